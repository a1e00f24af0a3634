"""`ti-loader gallery`, judged by the files that it writes."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from diffusers import StableDiffusionPipeline
from PIL import Image

from tests.formats.samples import REFUSED, A, B
from tests.support.files import a1111, a1111_image, torch_bytes, write
from tests.support.models import vectors
from tests.support.oracle import stock
from ti_loader import Registry, read_embeddings, toy
from ti_loader.toy.shapes import orange_share

QUICK = "--output", "out", "--model", "toy", "--steps", 2
HOOP = toy.EMBEDDINGS / "hoop.safetensors"


def contents():
    return json.loads(BeautifulSoup(Path("out/index.html").read_text(), "html.parser").find(id="contents").string)


def cards():
    return {card["title"]: card | dict(card["facts"] + card["details"]) for card in contents()["cards"]}


def pictures(card):
    return [Image.open(Path("out", picture["file"])) for picture in card["pictures"]]


def picture_bytes(colour, size=(40, 20), mode="RGB", **options):
    Image.new(mode, size, colour).save(buffer := io.BytesIO(), **{"format": "PNG"} | options)
    return buffer.getvalue()


def distance(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


@pytest.mark.parametrize("negative", [False, True])
def test_the_pictures_are_those_of_stock_diffusers_with_and_without_the_embedding(negative, run):
    options = "--model", "toy", "--guidance", 2, "--steps", 6, "--seed", 3, "--seed", 4, "--prompt", "a {} on blue"
    run("gallery", HOOP, "--output", "out", *options, *["--negative"] * negative)
    (pipe := toy.pipeline()).load_textual_inversion(str(HOOP))
    used = {"prompt": "a on blue", "negative_prompt": "<hoop>"} if negative else {"prompt": "a <hoop> on blue"}
    expected = [
        pipe(**call, num_inference_steps=6, guidance_scale=2, generator=torch.Generator().manual_seed(seed)).images[0]
        for seed in (3, 4)
        for call in (used, {"prompt": "a on blue"})
    ]
    found = pictures(cards()["hoop"])
    for picture, other in zip(found, expected, strict=True):
        other.save(same_jpeg := io.BytesIO(), "JPEG", qtables=picture.quantization, subsampling=0)
        assert distance(picture, Image.open(same_jpeg)) < 0.5
    assert (orange_share(found[0]) > 0.1) != negative


def test_a_long_prompt_is_read_whole_without_the_trigger_too(run):
    start = "a " * 80
    run("gallery", HOOP, *QUICK, "--prompt", start + "{} on blue", "--prompt", start + "{} on green")
    _, blue, _, green = pictures(cards()["hoop"])
    assert distance(blue, green) > 1


def test_settings_that_the_model_refuses_are_one_message(run):
    assert "cannot draw with these settings" in run("gallery", HOOP, *QUICK, "--steps", 5000, code=1).err


def test_a_card_tells_of_its_embedding(run, tmp_path):
    pipe = toy.pipeline()
    words = pipe.text_encoder.get_input_embeddings().weight[pipe.tokenizer.encode("purple cross")[1:-1]]
    write(tmp_path / "in/a/b/Ink.pt", a1111(2 * words.detach()) | {"step": 900, "sd_checkpoint_name": "v1-5"})
    run("gallery", "in", *QUICK)
    card = cards()["Ink"]
    assert (card["trigger"], card["folder"], card["File"], card["Fits"]) == ("Ink", "a/b", "a/b/Ink.pt", "toy")
    assert card["Vectors"].split()[::2] == ["2", "32"] and card["Nearest"].startswith("purple, cross, ")
    assert card["Trained"] == "900 steps on v1-5" and len(pictures(card)) == 4


def test_nearest_words_are_never_special_tokens_or_parts_of_a_character(run, tmp_path):
    write(tmp_path / "all.pt", a1111(toy.pipeline().text_encoder.get_input_embeddings().weight.detach()))
    words = " ".join(json.loads(run("inspect", "all.pt", "--model", "toy", "--json").out)[0]["nearest"])
    assert "triangle" in words and words.isprintable() and not any(odd in words for odd in ("\ufffd", "<|", "</w>"))


def test_broken_files_and_those_for_other_models_are_listed_with_no_path_of_this_machine(run, tmp_path):
    write(tmp_path / "in/good.pt", a1111(A))
    write(tmp_path / "in/xl.pt", {"clip_l": vectors(1, 768), "clip_g": vectors(1, 1280)})
    write(tmp_path / "in/xl.png", picture_bytes("red"))
    write(tmp_path / "in/nan.pt", a1111(A * torch.nan))
    write(tmp_path / "in/huge.pt", a1111(A.double() * 1e200))
    write(tmp_path / "in/bare.pt", A)
    named = write(tmp_path / "bad.pt", REFUSED["lfs"][0])
    assert "1 file for another model" in run("gallery", tmp_path / "in", named, *QUICK).out
    reasons = {problem["name"]: problem["reason"] for problem in contents()["problems"]}
    assert "768 + 1280" in reasons["in/xl.pt"] and "It fits SDXL" in reasons["in/xl.pt"]
    assert "Git LFS" in reasons["bad.pt"] and "NaN" in reasons["in/nan.pt"] and "float32" in reasons["in/huge.pt"]
    assert "ti-loader convert" in reasons["in/bare.pt"]
    assert [len(pictures(cards()[name])) for name in ("good", "xl", "huge")] == [4, 1, 0]
    assert str(tmp_path) not in Path("out/index.html").read_text()


def test_triggers_that_clash_or_are_words_or_markup_each_get_their_own_picture(run, tmp_path):
    (hoop,) = read_embeddings(HOOP)
    for number, name in enumerate(["x/blue", "y/blue", "ink (v2)"]):
        write(tmp_path / "in" / f"{name}.pt", a1111(hoop.vectors[0] * (1 + number / 1000)))
    options = "--prompt", "a ({}:1.1) on blue", "--syntax", "a1111", "--guidance", 2
    run("gallery", "in", *QUICK, *options, "--steps", 6)
    found = contents()["cards"]
    assert len({card["pictures"][0]["file"] for card in found}) == 3
    assert found[0]["pictures"][1]["caption"] == "a on blue · seed 0"
    for picture in (pictures(card)[0] for card in found):
        assert orange_share(picture) > 0.1 and np.argmax(picture.getpixel((1, 1))) == 2


def test_negative_takes_patterns_and_folders(run, tmp_path):
    for name in ("Bad-hands", "neg/blurry", "style"):
        write(tmp_path / "in" / f"{name}.pt", a1111(A))
    run("gallery", "in", *QUICK, "--negative", "bad*", "--negative", "neg/")
    labels = {name: card["pictures"][0]["label"] for name, card in cards().items()}
    assert labels == {"Bad-hands": "as negative", "blurry": "as negative", "style": "with"}


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
def test_other_families_draw_on_both_sides(family, run, tmp_path):
    stock(family).save_pretrained("model")
    for name in ("good", "bad"):
        write(tmp_path / "in" / f"{name}.pt", {"clip_l": A} | ({} if family == "flux" else {"clip_g": vectors(2, 48)}))
    run("gallery", "in", *QUICK, "--model", "model", "--size", "32x64", "--prompt", "a cat", "--negative", "bad")
    for card in cards().values():
        used, plain = pictures(card)
        assert used.size == (32, 64) and distance(used, plain) > 0


def test_only_what_changed_is_drawn_again(run, tmp_path):
    write(tmp_path / "in/a.pt", a1111(A))
    write(tmp_path / "in/b.pt", a1111(B))
    command = "gallery", "in", *QUICK, "--prompt", "a {}"
    printed = run(*command)
    assert "Drew 3 new" in printed.out and "3/3" in printed.err
    (tmp_path / "in/a.pt").rename(tmp_path / "in/renamed.pt")
    shutil.copytree(toy.MODEL, "moved")
    assert "Drew 0 new" in run(*command, "--model", "moved").out
    write(tmp_path / "in/b.pt", a1111(B * 2))
    assert "Drew 1 new" in run(*command).out
    for change in (("--steps", 3), ("--guidance", 3), ("--seed", 1), ("--prompt", "the {}"), ("--size", 16)):
        assert "Drew 3 new" in run(*command, *change).out
    (pipe := toy.pipeline()).unet.conv_out.bias.data += 0.1
    pipe.save_pretrained("moved")
    assert "Drew 3 new" in run(*command, "--model", "moved").out
    write(tmp_path / "out/pictures/mine.jpg", b"mine")
    assert "Drew 0 new" in run(*command, "--prune").out
    assert len(list(Path("out/pictures").iterdir())) == 4 and all(map(pictures, cards().values()))


def test_drawing_that_was_stopped_leaves_a_page_and_goes_on(run, monkeypatch):
    decode, calls = StableDiffusionPipeline.run_safety_checker, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return decode(*arguments)

    monkeypatch.setattr(StableDiffusionPipeline, "run_safety_checker", interrupted)
    assert "the same command goes on" in run("gallery", toy.EMBEDDINGS, *QUICK, code=130).err
    assert list(cards()) == ["amber", "hoop"] and len(list(Path("out/pictures").iterdir())) == 2
    assert "Drew 4 new" in run("gallery", toy.EMBEDDINGS, *QUICK).out and len(calls) == 7


@pytest.mark.parametrize("place", ["folder", "files", "bucket", "keys"])
def test_without_a_model_the_preview_beside_a_file_is_shown(place, run, tmp_path, s3):
    (turned := Image.Exif())[0x0112] = 6
    embeddings = {f"{name}.pt": torch_bytes(a1111(A)) for name in ("v1.5", "photo", "clear", "bare", "torn")}
    embeddings["inside.png"] = a1111_image(B, "inside")
    beside = {
        "v1.5.preview.png": picture_bytes("red", (2000, 1000)),
        "v1.5.png": picture_bytes("green"),
        "v1.5.txt": "Préféré\r\nof mine\r\n".encode("utf-16"),
        "photo.jpeg": picture_bytes("blue", format="JPEG", exif=turned),
        "clear.webp": picture_bytes((0, 0, 0, 0), mode="RGBA", format="WEBP"),
        "torn.preview.png": picture_bytes("red")[:50],
    }
    for name, data in (embeddings | beside).items():
        write(tmp_path / "in" / name, data), s3.put(f"in/{name}", data)
    root = "in" if place in ("folder", "files") else f"{s3.uri}/in"
    run(
        "gallery",
        *([root] if place in ("folder", "bucket") else [f"{root}/{n}" for n in embeddings]),
        "--output",
        "out",
    )
    found = {name: pictures(card) for name, card in cards().items()}
    assert distance(found["v1.5"][0], Image.new("RGB", (768, 384), "red")) < 1
    assert distance(found["photo"][0], Image.new("RGB", (20, 40), "blue")) < 1 and not found["photo"][0].getexif()
    assert distance(found["clear"][0], 255) < 1 and found["inside"] and found["bare"] == found["torn"] == []
    assert cards()["v1.5"]["description"] == "Préféré\nof mine"
    assert [problem["reason"][:27] for problem in contents()["problems"]] == ["torn.preview.png is damaged"]


def test_a_registry_shows_versions_aliases_and_damage(run, tmp_path):
    registry = Registry(tmp_path / "store")
    for values, description in ((A, "first"), (B, "second"), (A.half(), None)):
        registry.publish(values, "look", description=description)
    registry.set_alias("look", "prod", 2)
    registry.publish(B * 3, "gone"), registry.delete("gone"), registry.publish(-A, "rotten")
    registry.namespace("acme").publish(A, "private")
    next((tmp_path / "store/blobs/rotten.d").iterdir()).write_bytes(b"rot")
    run("gallery", "--registry", "store", *QUICK)
    assert [(card["trigger"], card["badges"], card["description"]) for card in cards().values()] == [
        ("<look@3>", ["latest", "other precision"], ""),
        ("<look@2>", ["prod"], "second"),
        ("<look@1>", ["other precision"], "first"),
    ]
    assert all(map(pictures, cards().values())) and [p["name"] for p in contents()["problems"]] == ["rotten@1"]
    assert str(tmp_path) not in Path("out/index.html").read_text()
    run("gallery", "--registry", "store", "--namespace", "acme", "--output", "out")
    assert list(cards()) == ["private@1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "does not exist"),
        (["https://127.0.0.1/a.pt"], "Give a path"),
        ([], "is empty"),
        ([HOOP, "--prompt", "a {}"], "Give --model too"),
        ([HOOP, "--output", "s3://bucket/page"], "not a path on this machine"),
        ([HOOP, *QUICK, "--negative", "bad*"], "matches no trigger"),
        ([HOOP, *QUICK, "--negative", "--guidance", 1], "ignores the negative prompt"),
        ([HOOP, *QUICK, "--guidance", "nan"], "the guidance must"),
        ([HOOP, *QUICK, "--guidance", "1e39"], "the guidance must"),
        ([HOOP, *QUICK, "--steps", 10**400], "steps must"),
        ([HOOP, *QUICK, "--syntax", "a1111", "--prompt", "[a|b] {}"], "[a|b]"),
        ([HOOP, *QUICK, "--prompt", "a ({}:1.2)"], "syntax"),
    ],
)
def test_a_refusal_writes_nothing(words, message, run, tmp_path):
    assert message in run("gallery", "--output", "out", *words, code=1).err
    assert list(tmp_path.iterdir()) == []


def test_somebody_elses_page_is_replaced_only_with_force(run, tmp_path):
    page = write(tmp_path / "out/index.html", b"<p>Mine")
    assert "is not a gallery" in run("gallery", HOOP, "--output", "out", code=1).err and page.read_text() == "<p>Mine"
    run("gallery", HOOP, "--output", "out", "--force")
    assert list(cards()) == ["hoop"]


def drawn():
    return {path.relative_to("out").as_posix() for path in Path("out").rglob("*.jpg")}


def test_a_purged_version_leaves_the_folder_at_the_next_run(run):
    acme = Registry("store").namespace("acme")
    acme.publish(A, "face", description="Private"), acme.publish(B, "face", description="Private")
    command = "gallery", "--registry", "store", "--namespace", "acme", "--output", "out"
    run(*command, *QUICK, "--prompt", "a {}")
    second, first = ({picture["file"][2:] for picture in card["pictures"]} for card in cards().values())
    assert "is empty" in run(*command, "--namespace", "typo", code=1).err and drawn() == first | second
    acme.purge("face@1")
    run(*command)
    assert drawn() == second
    acme.purge_all()
    run(*command)
    assert drawn() == first & second and "Private" not in Path("out/index.html").read_text()


def test_prune_reaches_a_registrys_pictures(run):
    Registry().publish(A, "look")
    for seed in (1, 2):
        run("gallery", *QUICK, "--prompt", "a {}", "--seed", seed, "--prune")
    assert len(drawn()) == 2 and len(pictures(cards()["look@1"])) == 2


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("vae/config.json", {"scaling_factor": 0.2}),
        ("text_encoder/config.json", {"hidden_act": "relu"}),
        ("tokenizer/tokenizer_config.json", {"pad_token": "!"}),
    ],
)
def test_a_model_with_other_settings_draws_again(file, change, run):
    path = shutil.copytree(toy.MODEL, Path("model")) / file
    command = "gallery", HOOP, *QUICK, "--model", "model", "--prompt", "a {}"
    run(*command)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert "Drew 2 new" in run(*command).out


@pytest.mark.parametrize(("syntax", "place"), [("comfy", "(embedding:{}:1.2)"), ("a1111", "[(({}))]")])
def test_the_markup_around_a_trigger_goes_with_it(syntax, place, run):
    run("gallery", HOOP, *QUICK, "--syntax", syntax, "--prompt", f"a {place} on (blue)")
    assert cards()["hoop"]["pictures"][1]["caption"] == "a on (blue) · seed 0"


def test_on_flux_a_trigger_does_not_take_over_a_word_of_the_prompt(run, tmp_path):
    stock("flux").save_pretrained("model")
    write(tmp_path / "in/cat.pt", {"clip_l": A})
    write(tmp_path / "in/bracketed.bin", {"<cat>": A})
    run("gallery", "in", *QUICK, "--model", "model", "--size", 32, "--prompt", "a Cat, {}")
    one, other = (pictures(card)[0] for card in contents()["cards"])
    assert distance(one, other) == 0


@pytest.mark.parametrize(("letter", "encoding"), [("猫", "utf-8"), ("😀", "utf-16")])
def test_a_long_description_is_cut_between_letters(letter, encoding, run, tmp_path):
    write(tmp_path / "in/a.pt", a1111(A))
    write(tmp_path / "in/a.txt", (letter * 9000).encode(encoding))
    run("gallery", "in", "--output", "out")
    assert cards()["a"]["description"] == letter * 4000 + "…"


def test_names_that_differ_only_in_case_keep_their_own_previews(run, s3):
    for name in ("Ink.pt", "ink.pt", "INK.pt", "neon.pt"):
        s3.put(f"in/{name}", torch_bytes(a1111(A)))
    for name in ("Ink.png", "ink.PNG", "Neon.png"):
        s3.put(f"in/{name}", picture_bytes("red"))
    run("gallery", f"{s3.uri}/in", "--output", "out")
    found = {name: [picture["caption"] for picture in card["pictures"]] for name, card in cards().items()}
    assert found == {"Ink": ["Ink.png"], "ink": ["ink.PNG"], "INK": [], "neon": ["Neon.png"]}


@pytest.mark.parametrize("tail", ["", "/x.pt"])
def test_sources_of_one_name_are_told_apart(tail, run, tmp_path):
    for tool in ("comfy", "webui"):
        write(tmp_path / tool / "embeddings/x.pt", a1111(A))
    run("gallery", f"comfy/embeddings{tail}", f"webui/embeddings{tail}", "--output", "out")
    names = [dict(card["facts"])["File"] for card in contents()["cards"]]
    assert names == ["comfy/embeddings/x.pt", "webui/embeddings/x.pt"]


def test_a_file_of_many_embeddings_is_one_problem(run, tmp_path):
    write(tmp_path / "many.bin", {"<a>": vectors(1, 768), "<b>": vectors(1, 768, seed=1)})
    assert "1 file for another model" in run("gallery", "many.bin", *QUICK).out and len(contents()["problems"]) == 1
