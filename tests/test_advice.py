"""A refusal's advice can be followed through the interface that was used."""

import ast
import re
import shlex
from pathlib import Path

import pytest

import ti_loader
from tests.support.files import a1111, kohya_lora, write
from tests.support.models import vectors
from tests.support.oracle import assert_reads
from ti_loader import Registry, toy
from ti_loader.cli import main
from ti_loader.cli._advice import REWORDINGS

PYTHON = re.compile(
    r"\w=|: source\}|pipe\.|\w\((?!s\))|load_\w+|use_\w+|from_single_file|boto3_session|\w_\w+ is |with force"
)
GENERATE = "generate --model toy --steps 1"
TRAIN = "train . --model toy --trigger <x> --output x.safetensors"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lora = kohya_lora(toy.pipeline(), ["unet"])
    for name, contents in {
        "red.pt": a1111(vectors(1)),
        "bare.pt": vectors(1),
        "one.bin": {"<a>": vectors(1)},
        "two.bin": {"<a>": vectors(2)},
        "lora.safetensors": lora,
        "bundle.safetensors": lora | {"bundle_emb.<a>.clip_l": vectors(3)},
        "word.safetensors": lora | {"bundle_emb.red.clip_l": vectors(3)},
        "model.safetensors": {"model.diffusion_model.out.0.weight": vectors(1)},
        "mirror/b.safetensors": b"mine",
    }.items():
        write(tmp_path / name, contents)
    Registry().publish(vectors(1), "b")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (f"{GENERATE} --embedding red.pt a", "--trigger '<red>'"),
        (f"{GENERATE} --embedding one.bin --embedding two.bin a", "ti-loader convert"),
        (f"{GENERATE} --embedding lora.safetensors a", "as --lora"),
        (f"{GENERATE} --embedding one.bin --lora bundle.safetensors a", "Leave one of them out"),
        (f"{GENERATE} --lora word.safetensors a", "another name"),
        (f"{GENERATE} --embedding one.bin (<a>:1.2)", "with --syntax"),
        (f"{GENERATE} --syntax a1111 <lora:ink:1>", "as --lora"),
        (f"{GENERATE} --syntax comfy embedding:a~b", "as --embedding"),
        ("inspect bare.pt --json", "ti-loader convert"),
        ("inspect model.safetensors", "as --model"),
        ("publish bare.pt", "ti-loader convert"),
        ("list --namespace A/B", "hexadecimal"),
        ("sync mirror", "with --force"),
        (f"{TRAIN} --batch-size 0", "--batch-size is 0"),
        (f"{TRAIN} --learning-rate 0", "--learning-rate is 0"),
    ],
)
def test_commands_give_no_advice_for_python(line, advice, files, capsys):
    assert main(line.split()) == 1
    message = "".join(capsys.readouterr())
    assert advice in message and not PYTHON.search(message)


@pytest.mark.parametrize("source", ["red.pt", "bare.pt"])
def test_the_advised_command_mends_the_file(source, files, capsys):
    assert main([*GENERATE.split(), "--embedding", source, "a"]) == 1
    advised = re.search("`ti-loader (.*)`", capsys.readouterr().err)[1]
    assert main(shlex.split(advised.replace("SOURCE", source))) == 0
    assert main([*GENERATE.split(), "--embedding", "NEW.safetensors", "a"]) == 0


def test_every_rewording_still_matches_a_message():
    trees = [
        ast.parse(path.read_text()) for path in Path(ti_loader.__file__).parent.rglob("*.py") if path.stem != "_advice"
    ]
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    everything = "\n".join(text for text in texts if isinstance(text, str))
    assert [pattern for pattern in REWORDINGS if not re.search(pattern, everything)] == []


def test_both_ways_out_that_a_scope_names_work_in_a_scope(pipe):
    advice = r"\{'<cat>': source\}, or shadow the word with allow_replacement=True"
    with pytest.raises(ValueError, match=advice), pipe.textual_inversion_scope({"cat": vectors(1)}):
        pass
    with pipe.textual_inversion_scope({"cat": vectors(1)}, allow_replacement=True):
        assert_reads(pipe, "cat", vectors(1))
    with pipe.textual_inversion_scope({"<cat>": vectors(1)}):
        assert_reads(pipe, "<cat>", vectors(1))


def test_methods_that_cannot_replace_do_not_advise_it(pipe):
    pipe.add_textual_inversion_embedding("<a>", vectors(1))
    for call, advice in [
        (lambda: pipe.add_textual_inversion_embedding("cat", vectors(1)), "Pass the token '<cat>' instead.$"),
        (lambda: pipe.load_textual_inversion({"cat": vectors(1)}), "Pass the token '<cat>' instead.$"),
        (lambda: pipe.load_textual_inversion({"<a>": vectors(2)}), "Unload that one first, or pass another token.$"),
    ]:
        with pytest.raises(ValueError, match=advice):
            call()
