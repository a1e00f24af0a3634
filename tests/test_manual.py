"""The manual's Python examples and the notebooks run as written, on the toy model."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import nbclient
import nbformat
import pytest
from diffusers import DiffusionPipeline
from PIL import Image

from tests.support.files import a1111, kohya_lora, torch_bytes, write
from tests.support.models import vectors
from tests.support.oracle import stock
from tests.support.servers import encoder_server
from ti_loader import Registry, toy

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MODEL, SERVER = "stable-diffusion-v1-5/stable-diffusion-v1-5", "http://127.0.0.1:8000"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def lora_files(folder):
    """Write what the examples with LoRAs load. Returns the tiny models that stand in for the large ones."""
    weights = kohya_lora(DiffusionPipeline.from_pretrained(toy.MODEL), ["unet"])
    write(folder / "ink-lora.safetensors", weights | {"bundle_emb.<ink>.clip_l": vectors(2)})
    for family, denoiser, second in (
        ("sdxl", "unet", {"clip_g": vectors(2, 48)}),
        ("flux", "transformer", {"t5": vectors(2, 96)}),
    ):
        stock(family).save_pretrained(folder / family)
        write(folder / f"ink-{family}" / "pytorch_lora_weights.safetensors", kohya_lora(stock(family), [denoiser]))
        write(folder / f"ink-{family}" / f"ink-{family}_emb.safetensors", {"clip_l": vectors(2)} | second)
    stock("refiner").save_pretrained(folder / "refiner")
    return {
        "stabilityai/stable-diffusion-xl-refiner-1.0": "refiner",
        "stabilityai/stable-diffusion-xl-base-1.0": "sdxl",
        "black-forest-labs/FLUX.1-dev": "flux",
        "steps=25": "steps=2",
    }


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "EasyNegative.safetensors", {"emb_params": vectors(8)})
    write(tmp_path / "cat-toy.pt", a1111(vectors(2, seed=1)))
    s3.put("cat-toy.pt", torch_bytes(a1111(vectors(2, seed=1))))
    shutil.copytree(toy.EMBEDDINGS, tmp_path / "embeddings")
    (tmp_path / "pictures").mkdir()
    Image.new("RGB", (40, 32), "orange").save(tmp_path / "pictures" / "1.jpg")
    swaps = {MODEL: toy.MODEL.as_posix(), "s3://my-bucket": s3.uri, "steps=2000": "steps=2"}
    swaps |= lora_files(tmp_path) if "stable-diffusion-xl" in "".join(examples(page)) else {}
    names = {}
    with ExitStack() as servers:
        for code in examples(page):
            if SERVER in code:
                (registry := Registry(tmp_path / "served")).publish("cat-toy.pt")
                registry.set_alias("cat-toy", "prod", 1)
                swaps[SERVER], _ = servers.enter_context(encoder_server("encoder", "--registry", registry.location))
            for old, new in swaps.items():
                code = code.replace(old, new)
            exec(compile(code, page.name, "exec"), names)
            if "refiner(" in code:
                assert [use.trigger for use in names["refiner"].explain_prompt("<ink>").fired] == ["<ink>"]
            if "<s0><s1>" in code:
                assert [use.vectors for use in names["pipe"].explain_prompt("<s0><s1>").fired] == [1, 1]
    assert isinstance(names["image"], Image.Image) if "image" in names else names["embedding"].shapes


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
