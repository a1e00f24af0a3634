import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers import EulerDiscreteScheduler
from PIL import Image

from tests.formats.samples import READABLE, REFUSED, WIDE, A, B
from tests.support.checkpoints import single_file
from tests.support.files import a1111, kohya_lora, write
from tests.support.models import pipeline, vectors
from tests.support.oracle import assert_reads, assert_same, stock
from ti_loader import Registry, read_embeddings, toy
from ti_loader.cli import main
from ti_loader.toy.shapes import orange_share


@pytest.fixture
def run(run):
    """As the shared `run`, but it returns the output alone, parsed if it is JSON, or on a failure the message."""

    def shown(*words, code=0):
        printed = run(*words, code=code)
        return json.loads(printed.out) if "--json" in words else printed.err if code else printed.out

    return shown


def test_demo(run):
    printed = run("demo")
    assert "toy model" in printed and "MultiHeadAttention: 2" in printed
    without, loaded, on_onnx = np.split(np.asarray(Image.open("demo-output/demo.png"), int)[30:, 110:], 3)
    assert orange_share(without) < 0.02 < 0.1 < orange_share(loaded) and abs(loaded - on_onnx).max() <= 2
    assert sum(path.stat().st_size for path in toy.MODEL.parent.rglob("*") if path.is_file()) < 3_000_000


def test_generate(run):
    Registry().publish(toy.EMBEDDINGS / "hoop.safetensors", "stored")
    options = "--model", "toy", "--guidance", 2
    assert "<hoop>: 2 vectors" in run("generate", *options, "--embedding", toy.EMBEDDINGS, "a <hoop> on blue")
    run("generate", *options, "a <stored@1> on blue")
    first, second = Image.open("image-1.png"), Image.open("image-2.png")
    assert orange_share(first) > 0.1 and first.tobytes() == second.tobytes()
    assert "Cannot open the model" in run("generate", "--model", ".", "a cat", code=1)


def test_inspect(run, tmp_path):
    write(tmp_path / "xl.safetensors", {"clip_l": vectors(2, 768), "clip_g": vectors(2, 1280)})
    write(tmp_path / "bad.pt", REFUSED["lfs"][0])
    good, bad = run("inspect", "xl.safetensors", "bad.pt", "--json", code=1)
    assert (good["trigger"], good["layout"], good["shapes"]) == ("xl", "clip_l+clip_g", [[2, 768], [2, 1280]])
    assert "SDXL" in good["fits"] and len(good["digest"]) == 64 and "Git LFS" in bad["error"]

    stock().save_pretrained("model")
    words = stock().text_encoder.get_input_embeddings().weight[stock().tokenizer.encode("cat whale")[1:-1]]
    write(tmp_path / "near.bin", {"<near>": 3 * words})
    near, other = run("inspect", "near.bin", "xl.safetensors", "--model", "model", "--json")
    assert [found.split()[0] for found in near["nearest"]] == ["cat", "whale"] and other["nearest"] is None


@pytest.mark.parametrize("terminal", [False, True])
def test_a_files_text_is_shown_as_text(terminal, run, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    monkeypatch.setenv("COLUMNS", "200")
    assert r"[red]:smile:\x1b[2J" in run("inspect", write(tmp_path / "a.bin", {"[red]:smile:\x1b[2J": A}).name)


def test_convert(run, tmp_path):
    write(tmp_path / "My Style.pt", a1111(A))
    run("convert", "My Style.pt", "one.safetensors", "--trigger", "<Toy>")
    (plain := pipeline()).load_textual_inversion("one.safetensors")
    assert_reads(plain, "<toy>", A)
    assert read_embeddings("one.safetensors")[0].trigger == "<Toy>"
    assert "--force" in run("convert", "My Style.pt", "one.safetensors", code=1)

    for name in ("nested.bin", "cog.pti"):
        write(tmp_path / "in" / name, READABLE[name][0])
    assert "Give a folder" in run("convert", "in", "all.safetensors", code=1)
    run("convert", "in", "out")
    assert read_embeddings("out") == read_embeddings("in")
    assert_same(safetensors.torch.load_file("out/cog.safetensors"), {"clip_l": A, "clip_g": WIDE})


FITS = {
    "clip_l": "SD 1.x, SD3, Flux",
    "clip_g": "SDXL refiner, SD3",
    "t5xxl": "SD3, Flux, Chroma, PixArt",
    "clip_l t5": "SD3, Flux",
    "clip_g t5": "SD3",
    "clip_l clip_g": "SDXL, SDXL refiner, SD3",
    "clip_l clip_g t5": "SD3",
    "emb_params": "SD 2.x",
}
WIDTHS = {"clip_l": 768, "clip_g": 1280, "t5": 4096, "t5xxl": 4096, "emb_params": 1024}


@pytest.mark.parametrize("keys", FITS)
def test_inspect_tells_the_models_that_fit_and_convert_keeps_every_part(keys, run, tmp_path):
    parts = {key: vectors(2 + row, WIDTHS[key]) for row, key in enumerate(keys.split())}
    write(tmp_path / "in.pt", parts)
    run("convert", "in.pt", "out.safetensors")
    before, after = run("inspect", "in.pt", "out.safetensors", "--json")
    assert ", ".join(before["fits"]) == FITS[keys] and FITS[keys] in run("inspect", "in.pt")
    assert all(before[fact] == after[fact] for fact in ("trigger", "encoders", "shapes", "digest", "fits"))
    if "t5" in keys:  # ComfyUI knows T5's part only by this key.
        assert_same(safetensors.torch.load_file("out.safetensors")["t5xxl"], parts[keys.split()[-1]])


def test_inspect_finds_the_nearest_words_of_the_clip_part_beside_t5(run, tmp_path):
    (model := stock("sd3")).save_pretrained("model")
    cat = model.text_encoder_2.get_input_embeddings().weight[model.tokenizer_2.encode("cat")[1]]
    write(tmp_path / "both.pt", {"clip_g": cat, "t5": vectors(2, 96)})
    write(tmp_path / "t5.pt", {"t5": vectors(2, 96)})
    both, alone = run("inspect", "both.pt", "t5.pt", "--model", "model", "--json")
    assert both["nearest"][0].split()[0] == "cat" and alone["nearest"] is None


@pytest.mark.parametrize("guidance", ["nan", "1e39"])
def test_generate_refuses_a_guidance_that_would_draw_black(guidance, run, tmp_path):
    assert "the guidance must" in run("generate", "--model", "toy", "--guidance", guidance, "a circle", code=1)
    assert not (tmp_path / "image-1.png").exists()


def test_convert_for_invokeai(run, tmp_path):
    """InvokeAI takes the width from the last axis of `emb_params` or `clip_g`, and from the first of any other key."""
    write(tmp_path / "in" / "learned_embeds.bin", {"<toy>": A})
    write(tmp_path / "in" / "xl.pti", {"text_encoders_0": A, "text_encoders_1": WIDE})
    run("convert", "in", "out", "--for", "invokeai")
    assert_same(safetensors.torch.load_file("out/toy.safetensors"), {"emb_params": A})
    assert_same(safetensors.torch.load_file("out/xl.safetensors"), {"clip_l": A, "clip_g": WIDE})
    assert read_embeddings("out") == read_embeddings("in")
    (plain := pipeline()).load_textual_inversion("out/toy.safetensors", token="<toy>")
    assert_reads(plain, "<toy>", A)
    write(tmp_path / "in" / "flux.pt", {"clip_l": A, "t5": WIDE})
    assert "SDXL only" in run("convert", "in", "more", "--for", "invokeai", code=1)
    assert sorted(path.stem for path in (tmp_path / "more").iterdir()) == ["toy", "xl"]
    assert "SDXL only" in run("convert", "in/flux.pt", "alone", "--for", "invokeai", code=1)
    assert not (tmp_path / "alone").exists()


def test_converting_again_writes_the_same_bytes(run, tmp_path):
    write(tmp_path / "in.safetensors", {"emb_params": A}, {f"fact é{number}": "1" for number in range(9)})
    for _ in range(3):
        run("convert", "in.safetensors", "out.safetensors")
    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert file.metadata()["fact é8"] == "1" and file.get_tensor("in").equal(A)


def test_the_registry_commands(run, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("TI_LOADER_REGISTRY", s3.uri)
    write(tmp_path / "toy.pt", a1111(A))
    write(tmp_path / "new.pt", a1111(B))
    assert run("publish", "toy.pt", "--json") == [{"name": "toy", "version": 1}]
    assert "toy\t2" in run("publish", "new.pt", "--name", "Toy", "--description", "007")
    run("alias", "toy", "prod", 1)
    assert [(v["aliases"], v["description"]) for v in run("history", "toy", "--json")] == [
        (["prod"], None),
        ([], "007"),
    ]
    assert "toy\t2\tprod: 1\t2x32" in run("list", "--long")
    run("pull", "toy@prod")
    assert "--force" in run("pull", "toy", code=1)
    assert_same(read_embeddings("toy.safetensors")[0].vectors[0], A)
    run("delete", "toy")
    assert (run("list", "--json"), run("list", "--deleted", "--json")) == ([], [{"name": "toy"}])
    assert "--undo" in run("pull", "toy", code=1)
    run("delete", "--undo", "toy")
    assert "No damage in the 1 name" in run("verify")
    s3.put(s3.keys()[0], b"rot")
    assert "corrupted" in run("verify", "--json", code=1)[0]["error"]
    assert run("list", "--registry", tmp_path / "other", "--json") == []


def test_export_loads_only_the_text_encoders(run, tmp_path):
    stock("sdxl").save_pretrained("model")
    (tmp_path / "model" / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    write(tmp_path / "xl.safetensors", {"clip_l": A, "clip_g": WIDE})
    rows = run("export", "out", "--model", "model", "--embedding", "xl.safetensors", "--dtype", "int8", "--json")
    assert [(row["fused"]["MultiHeadAttention"], 0 < row["error"] < 0.1) for row in rows] == [(3, True)] * 2
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert (manifest["triggers"], manifest["recipe"], manifest["zero_negative"]) == (["xl"], "sdxl", True)


def python(code, cwd):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)


def test_registry_commands_do_not_import_torch(tmp_path):
    Registry().publish(A, "a")
    code = """if True:
        import sys
        from ti_loader.cli import main
        for line in ("list --long", "history a", "alias a prod 1", "pull a", "verify", "delete a"):
            assert main(line.split()) == 0
        print({"torch", "boto3", "onnx", "onnxruntime"} & set(sys.modules))
    """
    assert python(code, tmp_path).stdout.endswith("set()\n")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_safetensors_files_are_inspected_converted_and_published_without_torch(dtype, tmp_path):
    values = A.to(dtype)
    write(tmp_path / "in/ink.safetensors", {"emb_params": values})
    write(tmp_path / "in/copy.safetensors", {"emb_params": A})
    code = """if True:
        import sys
        from ti_loader.cli import main
        for line in (
            "inspect in", "inspect in --duplicates --fits sdxl", "inspect in --duplicates", "convert in out",
            "convert in/ink.safetensors renamed.safetensors --trigger <new>", "publish in", "publish in",
            "publish in/ink.safetensors --name other", "pull ink",
        ):
            assert main(line.split()) == 0
        print("torch" in sys.modules)
    """
    assert python(code, tmp_path).stdout.endswith("False\n")
    for name in ("out/ink.safetensors", "renamed.safetensors", "ink.safetensors"):
        (written,) = safetensors.torch.load_file(tmp_path / name).values()
        assert torch.equal(written.float(), values.float())
        assert written.dtype == (torch.float32 if dtype.itemsize == 1 else dtype)


def test_a_missing_extra_is_named(tmp_path):
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "litserve", "webdataset"]))
        from ti_loader.cli import main
        lines = "export out --model toy", "serve out", "train . --model toy --trigger t --output t.safetensors"
        print([main(line.split()) for line in lines])
    """
    result = python(code, tmp_path)
    assert result.stdout == "[1, 1, 1]\n"
    assert all(f"ti-loader[{extra}]" in result.stderr for extra in ("onnx", "serve", "train"))


def test_generate_records_what_draws_the_picture_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registry, (hoop,) = Registry(), read_embeddings(toy.EMBEDDINGS / "hoop.safetensors")
    registry.set_alias("look", "prod", registry.publish(hoop, "look"))
    options = ["generate", "--model", "toy", "--steps", "2", "--seed", "7", "--syntax", "a1111"]
    assert main([*options, "a (<look@prod>:1.2) on blue"]) == 0
    first = Image.open("image-1.png")
    record = json.loads(first.text["ti_loader"])
    assert (record["prompt"], record["syntax"], record["seed"]) == ("a (<look@1>:1.2) on blue", "a1111", 7)
    assert record["embeddings"] == {"<look@1>": hoop.digest}
    registry.set_alias("look", "prod", registry.publish(toy.EMBEDDINGS / "amber.safetensors", "look"))
    for prompt in (record["prompt"], "a (<look@prod>:1.2) on blue"):
        assert main([*options, prompt]) == 0
    assert [Image.open(f"image-{n}.png").tobytes() == first.tobytes() for n in (2, 3)] == [True, False]


def drawn(pipe, prompt, **options):
    return np.asarray(pipe(prompt, num_inference_steps=2, generator=torch.Generator().manual_seed(0), **options)[0][0])


def test_generate_takes_a_size_and_loras_with_weights_and_embeddings(run, tmp_path):
    plain = toy.pipeline()
    first, second = (kohya_lora(plain, ["unet"], seed=seed) for seed in (0, 1))
    write(tmp_path / "one.safetensors", first | {"bundle_emb.<ink>.clip_l": A})
    write(tmp_path / "two" / "pytorch_lora_weights.safetensors", second)
    loras = "--lora", "one.safetensors:0.5", "--lora", "two"
    assert "Loaded: <ink>" in run("generate", "--model", "toy", "--steps", 2, "--size", "48x32", *loras, "a <ink>")
    plain.load_textual_inversion({"<ink>": A})
    without = drawn(plain, "a <ink>", width=48, height=32)
    plain.load_lora_weights(first, "one")
    plain.load_lora_weights(second, "two")
    plain.set_adapters(["one", "two"], [0.5, 1])
    wanted, found = drawn(plain, "a <ink>", width=48, height=32), np.asarray(Image.open("image-1.png"), int)
    assert abs(found - wanted).max() <= 1 < abs(found - without).max()
    assert json.loads(Image.open("image-1.png").text["ti_loader"])["size"] == [48, 32]


@pytest.mark.parametrize(
    "contents",
    [None, b"<html>", {"emb_params": A}, {f"lora_unet_none.lora_{side}.weight": A for side in ("up", "down")}],
)
def test_generate_refuses_what_is_no_lora_for_its_model(contents, run, tmp_path):
    if contents:
        write(tmp_path / "a.safetensors", contents)
    assert "a.safetensors" in run("generate", "--model", "toy", "--lora", "a.safetensors", "a", code=1)


@pytest.mark.parametrize("size", ["0", "30x32", "32x", "80000"])
def test_generate_refuses_a_size_before_it_opens_the_model(size, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "--model", "toy", "--size", size, "a"])
    assert "multiples of 8" in capsys.readouterr().err


def test_generate_escapes_what_would_steer_the_terminal(run, tmp_path):
    write(tmp_path / "a.bin", {(trigger := "<a\x1b]0;b\x07>"): A})
    printed = run("generate", "--model", "toy", "--steps", 1, "--embedding", "a.bin", "--output", "\x1b.png", trigger)
    assert printed.replace("\n", "").isprintable() and r"Loaded: <a\x1b]0;b\x07>" in printed


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"ti-loader {project['version']}\n"


def write_settings(folder):
    """All of the toy model's folder but its weights."""
    shutil.copytree(toy.MODEL, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return folder


@pytest.mark.parametrize("name", ["toy.safetensors", "toy.ckpt"])
def test_a_single_file_with_its_settings_beside_it_is_a_model(name, run, tmp_path):
    weights = single_file(toy.pipeline())
    path = write(write_settings(tmp_path / "m") / name, {"state_dict": weights} if "ckpt" in name else weights)
    run("generate", "--model", path, "--steps", 2, "a red ring")
    assert np.array_equal(Image.open("image-1.png"), drawn(toy.pipeline(), "a red ring"))
    nearest = [run("inspect", toy.EMBEDDINGS, "--model", model, "--json") for model in (path, "toy")]
    assert nearest[0] == nearest[1]


def test_a_single_file_alone_takes_its_base_models_settings_from_the_hub_cache(run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    write(tmp_path / "v.safetensors", single_file(plain := toy.pipeline()) | {"v_pred": torch.zeros(0)})
    words = "generate", "--model", "v.safetensors", "--steps", 2, "a red ring"
    assert "stable-diffusion-v1-5, which cannot be fetched" in run(*words, code=1)
    repository = tmp_path / "hub" / "models--stable-diffusion-v1-5--stable-diffusion-v1-5"
    write_settings(repository / "snapshots" / ("0" * 40))
    write(repository / "refs" / "main", b"0" * 40)
    run(*words)
    plain.scheduler = EulerDiscreteScheduler.from_config(plain.scheduler.config, prediction_type="v_prediction")
    assert np.array_equal(Image.open("image-1.png"), drawn(plain, "a red ring"))


def test_a_file_that_is_no_whole_model_is_refused(run, tmp_path):
    weights, folder = single_file(toy.pipeline()), write_settings(tmp_path / "m")
    write(folder / "lora.safetensors", kohya_lora(toy.pipeline(), ["unet"]))
    write(folder / "cut.safetensors", write(folder / "whole.safetensors", weights).read_bytes()[:-9])
    write(folder / "list.ckpt", [A])
    write(folder / "unet.safetensors", {key: value for key, value in weights.items() if key.startswith("model.")})
    for name in ("lora.safetensors", "cut.safetensors", "unet.safetensors", "list.ckpt", "gone.ckpt"):
        assert "Cannot open the model" in run("generate", "--model", folder / name, "a", code=1)


def test_generate_refuses_a_size_that_its_model_cannot_draw(run):
    model = pipeline("sd3")
    model.transformer = type(model.transformer).from_config(model.transformer.config, patch_size=8)
    model.save_pretrained("model")
    assert "another --size" in run("generate", "--model", "model", "--size", 24, "a", code=1)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_generate_replaces_only_its_own_pictures_without_force(name, run, tmp_path):
    Image.new("RGB", (8, 8)).save(name)
    words = "generate", "--model", "toy", "--steps", 1, "--output", name, "a ring"
    assert "--force" in run(*words, code=1) and Image.open(name).size == (8, 8)
    run(*words, "--force")
    run(*words, "--size", 16)
    assert Image.open(name).size == (16, 16)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--steps", 5000], "cannot draw"), (["--output", "s3://bucket/a.png"], "not a path on this machine")],
)
def test_what_generate_cannot_do_is_one_message(words, message, run, tmp_path):
    assert message in run("generate", "--model", "toy", "--steps", 1, *words, "a ring", code=1)
    assert list(tmp_path.iterdir()) == []


def test_generate_takes_any_whole_number_as_its_seed(run):
    for seed in (-1, 2**70 - 1):
        run("generate", "--model", "toy", "--steps", 1, "--seed", seed, "a ring")
    assert Image.open("image-1.png").tobytes() == Image.open("image-2.png").tobytes()


def test_generate_heeds_a_negative_prompt_on_flux(run):
    pipeline("flux").save_pretrained("model")
    for more in ([], ["--negative-prompt", "a dog"]):
        run("generate", "--model", "model", "--steps", 2, "--size", 32, *more, "a cat")
    assert Image.open("image-1.png").tobytes() != Image.open("image-2.png").tobytes()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("text_encoder/model.safetensors", lambda data: data[:5000]),
        ("text_encoder/config.json", lambda data: data.replace(b'"intermediate_size": ', b'"intermediate_size": 1')),
        ("model_index.json", lambda data: data.replace(b"StableDiffusionPipeline", b"LaterPipeline")),
    ],
    ids=["cut short", "other shapes", "unknown class"],
)
def test_a_damaged_model_is_one_message(file, damage, run, tmp_path):
    path = shutil.copytree(toy.MODEL, tmp_path / "model") / file
    path.write_bytes(damage(path.read_bytes()))
    assert "Cannot open the model" in run("generate", "--model", "model", "a ring", code=1)
