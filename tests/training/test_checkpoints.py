"""What a run keeps, what it starts from, and what it refuses to go on with or to replace."""

import json
import re
import shutil
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch

from tests.support.files import a1111, write
from tests.support.models import pair, pipeline, vectors
from tests.support.oracle import assert_reads, assert_same
from tests.training.test_loop import command, trained
from ti_loader import Embedding, Registry, TILoaderError, attach, read_embeddings
from ti_loader.cli import main
from ti_loader.training import Settings, TextualInversionModel, train

STORED = Path(__file__).parents[1] / "stored"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cards(folder):
    found = re.search(r'<script id="contents"[^>]*>(.*?)</script>', (folder / "index.html").read_text(), re.DOTALL)
    return json.loads(found[1])["cards"]


def test_a_better_step_survives_a_worse_one(pictures, tmp_path, capsys):
    output, folder = tmp_path / "x.safetensors", tmp_path / "x-run"
    assert main(command(pictures, "x", "--steps", "40", "--checkpoint-every", "20", "--batch-size", "4")) == 0
    (at_40,) = read_embeddings(output)
    assert main(command(pictures, "x", "--steps", "42", "--learning-rate", "9", "--batch-size", "4")) == 0
    kept = {int(path.stem[2:]): read_embeddings(path)[0] for path in (folder / "checkpoints").iterdir()}
    assert sorted(kept) == [20, 40, 42] and kept[40] == at_40 and [kept[42]] == read_embeddings(output)
    assert [kept[step].metadata["learning_rate"] for step in (40, 42)] == ["0.005", "9.0"]
    losses = {step: float(embedding.metadata["validation_loss"]) for step, embedding in kept.items()}
    best = min(losses, key=losses.get)
    assert best != 42 and f"checkpoints/x-{best:06d}.safetensors" in capsys.readouterr().out.splitlines()[-2]
    assert [(card["title"], card["best"]) for card in cards(folder)] == [(f"Step {s}", s == best) for s in (20, 40, 42)]
    for card in cards(folder):
        assert (folder / card["pictures"][0]["file"]).exists() and (folder / dict(card["facts"])["File"]).exists()


def test_each_checkpoints_file_holds_the_vectors_of_its_step(pictures):
    whole, half = trained(pictures, "whole", pipeline("sdxl")), trained(pictures, "half", pipeline("sdxl"), steps=2)
    assert [read_embeddings(path)[0] for path in whole.checkpoints.values()] == [half.embedding, whole.embedding]
    assert whole.best == whole.checkpoints[min((2, 4), key=whole.validation.get)]
    (pipe := attach(pipeline("sdxl"))).load_textual_inversion_embeddings(whole.checkpoints[2])
    assert_reads(pipe, "a <x>", "a", half.embedding.vectors, family="sdxl")


def test_what_a_kill_after_the_checkpoint_left_out_is_written_on_resuming(pictures, tmp_path):
    first = trained(pictures, "x")
    before = snapshot(tmp_path)
    for path in (first.checkpoints[4], first.folder / "samples" / "step-000004.png", tmp_path / "x.safetensors"):
        path.unlink()
    trained(pictures, "x", learning_rate=1)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("contents", [b"my notes", {"<x>": vectors(3)}], ids=["text", "embedding"])
def test_an_unrelated_file_at_the_output_is_refused(contents, pictures, tmp_path):
    trained(pictures, "x")
    write(tmp_path / "x.safetensors", contents)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="this run did not write it"):
        trained(pictures, "x", steps=6)
    assert snapshot(tmp_path) == before


def test_a_file_that_takes_the_outputs_name_during_the_run_is_kept(pictures, tmp_path):
    pipe = pipeline()
    pipe.vae.decoder.register_forward_hook(lambda *_: write(tmp_path / "x.safetensors", b"mine") and None)
    with pytest.raises(ValueError, match="this run did not write it"):
        trained(pictures, "x", pipe)
    assert (tmp_path / "x.safetensors").read_bytes() == b"mine"


def test_the_output_of_an_earlier_step_is_the_runs_own(pictures, tmp_path):
    early = trained(pictures, "x", steps=2)
    trained(pictures, "x")
    shutil.copy(early.checkpoints[2], tmp_path / "x.safetensors")
    assert [trained(pictures, "x", steps=6).embedding] == read_embeddings(tmp_path / "x.safetensors")


def test_a_new_run_does_not_write_among_other_files(pictures, tmp_path):
    write(tmp_path / "x-run" / "loss.png", b"mine")
    with pytest.raises(ValueError, match=r"holds files, but no checkpoint\.state"):
        trained(pictures, "x")


def test_a_checkpoint_with_any_bytes_zeroed_is_refused(pictures, tmp_path):
    path = trained(pictures, "x").folder / "checkpoint.state"
    whole, output = path.read_bytes(), (tmp_path / "x.safetensors").read_bytes()
    damaged = [whole[:at] + bytes(4) + whole[at + 4 :] for at in range(len(whole) - 4, 0, -97)]
    for data in (*damaged, whole[:-1], whole.replace(b'losses\\": [', b'losses\\":[1')):
        path.write_bytes(data)
        with pytest.raises(TILoaderError, match="is damaged"):
            train(None, pictures, "<x>", tmp_path / "x.safetensors")
    assert (tmp_path / "x.safetensors").read_bytes() == output


def tuned(pipe, name):
    weight = [weight for weight in getattr(pipe, name).parameters() if weight.ndim > 1][5]
    weight.data += 0.002
    return pipe


@pytest.mark.parametrize(
    ("part", "word"),
    [("text_encoder", "text encoder"), ("text_encoder_2", "text encoder"), ("unet", "UNet"), ("vae", "VAE")],
)
def test_a_model_with_one_other_tensor_is_refused(part, word, pictures, tmp_path):
    trained(pictures, "x", pipeline("sdxl"), steps=1)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=f"differs in {word}\\."):
        trained(pictures, "x", tuned(pipeline("sdxl"), part))
    assert snapshot(tmp_path) == before


def test_other_loaded_embeddings_do_not_make_another_model(pipe, pictures):
    trained(pictures, "x", steps=2)
    pipe.load_textual_inversion_embeddings({f"<{n}>": vectors(70, seed=n) for n in range(30)})
    assert trained(pictures, "x", pipe).embedding == trained(pictures, "whole").embedding


@pytest.fixture
def old(tmp_path):
    """A function that resumes the stored run of format 1, and the pipeline that it uses."""
    folder = shutil.copytree(STORED / "format-1", tmp_path / "old")
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder / "pipeline")

    def resume(steps=4, **settings):
        chosen = Settings(vectors=2, steps=steps, **settings)
        return train(pipe, folder / "pictures", "<x>", folder / "x.safetensors", chosen)

    return resume, pipe


def test_a_format_1_run_keeps_the_step_that_it_had_reached(old):
    assert read_embeddings(old[0]().checkpoints[2]) == read_embeddings(STORED / "format-1" / "x.safetensors")


@pytest.mark.parametrize("start", [-8, -260, -300, -600])
def test_a_format_1_checkpoint_with_zeroed_bytes_is_refused(start, old, tmp_path):
    data = bytearray((path := tmp_path / "old" / "x-run" / "checkpoint.state").read_bytes())
    data[start : start + 4] = bytes(4)
    path.write_bytes(data)
    with pytest.raises(TILoaderError, match="is damaged"):
        old[0]()


@pytest.mark.parametrize("factor", [100, 2, 1.01, float("nan")])
def test_a_format_1_run_refuses_a_text_encoder_that_changes_its_loss(factor, old, tmp_path):
    resume, pipe = old
    pipe.text_encoder.final_layer_norm.weight.data *= factor
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="differs in text encoder"):
        resume()
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("part", ["unet", "vae"])
def test_a_format_1_run_refuses_a_model_with_one_other_tensor(part, old):
    resume, pipe = old
    tuned(pipe, part)
    with pytest.raises(ValueError, match="VAE, UNet"):
        resume()


def test_a_format_1_run_may_change_its_precision(old):
    assert list(old[0](precision="bf16").checkpoints) == [2, 4]


def test_a_format_2_run_goes_on(tmp_path):
    stored, first = shutil.copytree(STORED / "run-format-2", tmp_path / "stored"), STORED / "format-1"
    pipe = diffusers.DiffusionPipeline.from_pretrained(first / "pipeline")
    resumed, whole = (
        train(pipe, first / "pictures", "<x>", stored / name, Settings(vectors=2, steps=4))
        for name in ("x.safetensors", "whole.safetensors")
    )
    assert list(resumed.checkpoints) == [1, 2, 4]
    assert_same(resumed.embedding.vectors, whole.embedding.vectors, 1e-3)


def test_init_takes_any_source(pipe, s3, tmp_path):
    path = write(tmp_path / "toy.pt", a1111(start := vectors(5)))
    s3.put("toy.pt", path.read_bytes())
    bare = write(tmp_path / "bare.bin", start)
    for init in (str(path), path, path.read_bytes(), f"{s3.uri}/toy.pt", str(bare), start, Embedding("t", start)):
        assert_same(TextualInversionModel(pipe, "<x>", init=init).embedding().vectors[0], start)
    longer = TextualInversionModel(pipe, "<x>", init=path, vectors=7).embedding()
    assert_same(longer.vectors[0], torch.cat([start, start[:2]]))


def test_init_gives_each_encoder_its_part(xl, tmp_path):
    path = Embedding("<both>", pair(2)).save(tmp_path / "both.safetensors")
    assert_same(TextualInversionModel(xl, "<x>", init=path).embedding().vectors, pair(2))


def test_an_init_that_cannot_be_used_is_not_read_as_words(pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "wide.pt", a1111(vectors(2, 48)))
    write(tmp_path / "cat" / "two.bin", {"<a>": vectors(1), "<b>": vectors(1, seed=1)})
    for init, message in [("typo.safetensors", "does not exist"), ("wide.pt", "another model"), ("./cat", "holds 2")]:
        with pytest.raises(TILoaderError, match=message):
            TextualInversionModel(pipe, "<x>", init=init)
    assert not pipe.textual_inversions
    TextualInversionModel(pipe, "<x>", init="cat")
    assert_reads(pipe, "<x>", "cat")


def test_a_run_from_a_file_or_a_reference_records_its_training(pictures, tmp_path, capsys, monkeypatch):
    path = write(tmp_path / "start.safetensors", {"emb_params": (start := vectors(3))})
    Registry().publish(path, "start")
    for name, init in (("x", str(path)), ("y", "<start@1>")):
        output = tmp_path / f"{name}.safetensors"
        options = ["--model", "toy", "--trigger", "<x>", "--steps", "1", "--learning-rate", "1e-6", "--publish", name]
        assert main(["train", str(pictures), *options, "--init", init, "--output", str(output)]) == 0
        assert_same(safetensors.torch.load_file(output)["<x>"], start, 2e-6)
    facts = Registry().resolve("x").metadata
    wanted = {"base_model": "toy", "steps": "1", "learning_rate": "1e-06", "init": "start.safetensors", "pictures": "8"}
    assert wanted.items() <= facts.items() and str(tmp_path) not in str(facts)
    for terminal in (False, True):
        monkeypatch.setattr("sys.stdout.isatty", lambda terminal=terminal: terminal)
        capsys.readouterr()
        assert main(["history", "x"]) == 0 and "base_model: toy" in capsys.readouterr().out


def test_runs_that_lie_among_the_pictures_are_not_trained_on(pictures):
    for name, steps in (("x", 1), ("x", 2), ("y", 1)):
        result = train(pipeline(), pictures, "<x>", pictures / f"{name}.safetensors", Settings(steps=steps))
        assert result.embedding.metadata["pictures"] == "8"


def test_steps_that_are_made_again_from_a_backup_get_their_own_files(pictures, tmp_path):
    backup = (state := trained(pictures, "x", steps=2).folder / "checkpoint.state").read_bytes()
    worse = trained(pictures, "x", learning_rate=1)
    state.write_bytes(backup)
    (tmp_path / "x.safetensors").unlink()
    again, whole = trained(pictures, "x"), trained(pictures, "whole")
    assert read_embeddings(again.checkpoints[4]) == [whole.embedding]
    assert len({(run.folder / "samples/step-000004.png").read_bytes() for run in (again, whole)}) == 1
    assert [worse.embedding] in [read_embeddings(path) for path in again.checkpoints[4].parent.iterdir()]


def sample_prompt(result):
    return cards(result.folder)[0]["pictures"][0]["caption"]


def test_a_caption_with_markup_around_the_trigger_is_drawn_as_it_is_trained(pictures):
    (pictures / "0.txt").write_text("a (<x>:1.2) on red")
    assert sample_prompt(trained(pictures, "x", steps=1)) == "a (<x>:1.2) on red"


@pytest.mark.parametrize(("given", "used"), [("a {} on red", "a <x> on red"), ("a beach", "a beach, <x>")])
def test_a_sample_always_shows_the_embedding(given, used, pictures):
    assert sample_prompt(trained(pictures, "x", steps=1, sample_prompt=given)) == used


def test_a_sample_prompt_that_cannot_be_drawn_is_refused_before_the_first_step(pictures, tmp_path):
    with pytest.raises(ValueError, match="not valid Unicode"):
        trained(pictures, "x", sample_prompt="a \udcff <x>")
    assert not (tmp_path / "x-run").exists()


def test_a_run_from_a_name_that_has_moved_goes_on_and_names_no_folder(pictures, tmp_path, capsys):
    Registry().publish(vectors(2), "cat")
    words = ["train", str(pictures), "--model", "toy", "--trigger", "<x>", "--output", str(tmp_path / "x.safetensors")]
    for steps in ("1", "2"):
        assert main([*words, "--init", "<cat>", "--publish", "cat", "--steps", steps]) == 0
    assert Registry().resolve("cat@3").metadata["init"] == "<cat@1>"
    assert main([*words, "--init", "<cat@2>", "--steps", "3"]) == 1 and "differs in init" in capsys.readouterr().err


def test_one_picture_as_the_data_is_not_called_missing(pictures):
    with pytest.raises(ValueError, match="Give its folder"):
        trained(pictures / "0.png", "x")
