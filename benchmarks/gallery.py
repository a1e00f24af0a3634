"""A gallery of 5,000 cards: grouping, writing, and the time until Chromium has it ready."""

import contextlib
import io
import statistics

import safetensors.torch
import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from torch.nn.functional import normalize

from benchmarks import SCRATCH
from benchmarks.timing import header, once, race, row, show, versus
from tests.gallery.browser import DESKTOP, PHONE, launch
from ti_loader import Embedding
from ti_loader.cli import main
from ti_loader.gallery.duplicates import NEAR, find_duplicates

COUNT = 5000
# Each ends with the milliseconds at which the next frame has been drawn.
DRAWN = "await new Promise(done => requestAnimationFrame(() => setTimeout(done)));"
READY = f"""async () => {{
    const shown = [...document.images].filter(image => image.getBoundingClientRect().top < innerHeight);
    const late = performance.now() + 20000;
    do {{ {DRAWN} }} while (!shown.every(image => image.naturalWidth) && performance.now() < late);
    return performance.now();
}}"""
SEARCH = f"""async () => {{
    const start = performance.now(), box = document.getElementById("search");
    box.value = "look-49"; box.dispatchEvent(new Event("input")); {DRAWN}
    return performance.now() - start;
}}"""


def downloads(sizes):
    """Vectors of which a tenth are copies: exact, in float16, or near."""
    found = [torch.randn(sizes[number % len(sizes)], 768) / 50 for number in range(COUNT * 9 // 10)]
    copies = (torch.clone, torch.Tensor.half, lambda part: part + torch.randn_like(part) / 500)
    return found + [copies[number % 3](found[number]) for number in range(COUNT // 10)]


def every_pair(parts):
    """The plain way: one product of all vectors of each shape. It finds the pairs, and neither sorts nor joins them."""
    for shape in {part.shape for part in parts}:
        rows = normalize(torch.stack([part.float().flatten() for part in parts if part.shape == shape]))
        (rows @ rows.T >= NEAR).nonzero()


def grouping():
    header("Group 5,000 embeddings", "ti_loader", "Every pair's cosine in PyTorch", "Times faster")
    base = torch.randn(8, 768)
    for name, parts, groups in (
        ("1 to 75 vectors each, a tenth copies", downloads([1, 2, 4, 8, 8, 16, 32, 75]), COUNT // 10),
        ("8 vectors each, a tenth copies", downloads([8]), COUNT // 10),
        ("8 vectors each, all near each other", [base + torch.randn_like(base) / 10 for _ in range(COUNT)], 1),
    ):
        # An embedding remembers its digest, so each round gets new ones.
        fresh, found = [[Embedding("look", part) for part in parts] for _ in range(3)], []
        runners = {"ours": lambda: found.append(find_duplicates(fresh.pop())), "peer": lambda: every_pair(parts)}
        versus(name, *race(runners, repeat=3, warm=0).values())
        assert len(found[0]) == groups


def write_folder(folder):
    for number, part in enumerate(downloads([8])):
        (path := folder / f"set-{number % 50}" / f"look-{number}.safetensors").parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file({"emb_params": part}, path, {"step": str(number), "sd_checkpoint_name": "v1-5"})
        path.with_suffix(".txt").write_text(f"The look of picture {number}, in ink and watercolour on rough paper.")
        Image.effect_noise((16, 16), 64).resize((256, 256)).save(path.with_suffix(".jpg"))


def command():
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["gallery", str(SCRATCH / "in"), "--output", str(SCRATCH / "out")]) == 0


def visit(browser, device, slowdown):
    """Seconds until the first cards and their pictures are on the screen, and then for the first search."""
    with browser.new_context(**device) as context:
        page = context.new_page()
        context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": slowdown})
        page.goto((SCRATCH / "out/index.html").as_uri(), wait_until="domcontentloaded")
        times = page.evaluate(READY) / 1000, page.evaluate(SEARCH) / 1000
        assert page.get_by_role("status").inner_text() == "111 of 5,000 cards"
    return times


def page():
    write_folder(SCRATCH / "in")
    header("5,000 files with previews of 256 pixels", "Time")
    row("`gallery`, the first time", show(once(command)))
    row("`gallery` again", show(once(command)))
    header("The page in Chromium", "Until usable", "The first search")
    with sync_playwright() as playwright:
        browser = launch(playwright)
        for name, device, slowdown in (("Desktop", DESKTOP, 1), ("Phone, with a CPU 4 times slower", PHONE, 4)):
            visits = [visit(browser, device, slowdown) for _ in range(5)]
            row(name, *(show(statistics.median(times)) for times in zip(*visits, strict=True)))


if __name__ == "__main__":
    torch.manual_seed(0)
    grouping()
    page()
