import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.formats.samples import A, B
from tests.registry.helpers import bytes_in, elsewhere, raw
from tests.support.files import a1111, write
from ti_loader import Registry
from ti_loader.cli import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "Toy.pt", a1111(A))
    write(tmp_path / "new.pt", a1111(B))

    def run(line, code=0, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        assert main(line.split()) == code
        out, error = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + error

    return run


def test_the_log_has_each_commands_note(run):
    for line in ("publish Toy.pt --note one", "alias toy prod 1 --note two", "delete toy --note \x1b[2J"):
        run(line)
    run("delete --undo toy")
    rows = [line.split("\t")[1:] for line in run("log toy").splitlines()]
    assert rows == [
        ["action", "version", "alias", "note"],
        ["publish", "1", "", "one"],
        ["alias", "1", "prod", "two"],
        ["delete", "", "", "\\x1b[2J"],
        ["restore", "", "", ""],
    ]
    assert run("history toy --json")[0]["triggers"] == ["Toy"]


def test_a_purge_must_be_confirmed(run):
    run("publish Toy.pt")
    run("publish new.pt --name toy")
    for typed in ("", "\n", "no\n"):
        assert "erases every version of toy at" in (said := run("purge toy", 1, typed)) and "--yes" in said
    assert "erases version 1 of toy" in run("purge toy@1", typed="yes\n")
    assert "Purge a number" in run("purge toy@prod --yes", 1)
    assert run("purge toy --yes --note why --json") == [{"name": "toy", "purged": [2]}]
    assert run("log toy --json")[-1]["note"] == "why" and run("list --json") == []


def test_every_command_takes_a_namespace(run):
    run("publish new.pt")
    for line in ("publish Toy.pt", "alias toy prod 1", "history toy", "log toy", "pull toy@prod", "pull new", "verify"):
        run(f"{line} --namespace acme")
    assert (run("list --json"), run("list --namespace acme --json")) == ([{"name": "new"}], [{"name": "toy"}])
    assert "not in the registry" in run("pull toy", 1)
    assert "not a valid namespace" in run("list --namespace=", 1)
    assert "Pass --namespace" in run("purge --all --yes", 1)
    assert "every name at" in run("purge --all --namespace acme", 1)
    assert run("purge --all --namespace acme --yes --json") == [{"name": "toy", "purged": [1]}]
    assert Registry().names() == ["new"]


def test_sync(run, tmp_path):
    run("publish Toy.pt new.pt")
    run("alias toy prod 1")
    assert run("sync out --alias prod --json") == [{"name": "toy", "change": "written"}]
    assert "1 file(s) in out are up to date" in run("sync out --alias prod")
    write(tmp_path / "out" / "new.safetensors", b"mine")
    assert "new\tskipped" in run("sync out", 1)
    assert "new\twritten" in run("sync out --force")


@pytest.mark.parametrize("command", ["verify", "purge --all --namespace acme --yes"])
def test_a_folder_that_does_not_exist(command, run):
    assert "There is no registry at" in run(f"{command} --registry typo", 1)


def test_pull_suggests_a_spelling_from_s3(run, s3):
    run(f"publish Toy.pt --registry {s3.uri}")
    assert "Did you mean 'toy'" in run(f"pull toys --registry {s3.uri}", 1)


def test_the_new_commands_do_not_import_torch(tmp_path):
    Registry().namespace("acme").publish({"a": A, "b": A})
    code = """if True:
        import sys
        from ti_loader.cli import main
        for line in ("log a", "sync out", "purge a --yes", "purge --all --yes"):
            assert main([*line.split(), "--namespace", "acme"]) == 0
        print({"torch", "boto3"} & set(sys.modules))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.endswith("set()\n")


def test_a_command_waits_for_a_slow_store_instead_of_using_its_cache(run, s3, tmp_path):
    run(f"publish Toy.pt --registry {s3.uri}")
    run(f"pull toy@1 first --registry {s3.uri}")
    elsewhere(lambda: Registry(s3.uri, cache_dir=tmp_path / "elsewhere").purge("toy"))
    s3.proxy.fault = lambda request: time.sleep(1.3 * ("/names/" in request.path and len(s3.proxy.requests) == 1))
    s3.proxy.requests.clear()
    assert "toy@1 was purged" in run(f"pull toy@1 second --registry {s3.uri}", 1)
    assert raw(A) not in bytes_in(os.environ["XDG_CACHE_HOME"])


def test_an_s3_address_is_not_taken_for_a_folder(run, tmp_path):
    run("publish Toy.pt")
    for line in ("sync s3://x/y", "pull toy s3://x/y"):
        assert "not a path on this machine" in run(line, 1)
    with pytest.raises(ValueError, match="not a path on this machine"):
        Registry(Path("s3://x/y"))
    assert not (tmp_path / "s3:").exists()
