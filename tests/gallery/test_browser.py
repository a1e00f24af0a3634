"""The page in headless Chromium."""

import mimetypes
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.gallery.browser import DESKTOP, PHONE
from tests.support.files import a1111, write
from tests.support.models import vectors
from ti_loader import Registry, toy
from ti_loader.gallery import Card, Picture, write_page

MARKUP = "</script><!--<img src=x onerror=\"document.title='run'\">{{7*7}}&amp;"
TITLES = "#list article h2"


@pytest.fixture
def downloads(run, tmp_path):
    """The page of an untidy folder."""
    ink = vectors(2, 768)
    write(tmp_path / "in/styles/ink.pt", a1111(ink) | {"sd_checkpoint_name": "anything-v3"})
    write(tmp_path / "in/styles/old/ink-half.pt", a1111(ink.half()))
    write(tmp_path / "in/styles-2/Café.pt", a1111(vectors(1, 1024)))
    write(tmp_path / "in/xl.pt", {"clip_l": ink, "clip_g": vectors(2, 1280)})
    write(tmp_path / f"in/{'W' * 150}.pt", a1111(vectors(3, 768)))
    write(tmp_path / "in/broken.pt", b"")
    Image.new("RGB", (60, 90), "teal").save(tmp_path / "in/styles/ink.png")
    run("gallery", "in", "--output", "out")
    return tmp_path / "out/index.html"


def expect_loaded(images, count):
    expect(images).to_have_count(count)
    for image in images.all():
        image.scroll_into_view_if_needed()
        expect(image).not_to_have_js_property("naturalWidth", 0)


def test_search_and_filters_combine(downloads, visit):
    page = visit(downloads)
    search, model, folder = (page.get_by_label(name, exact=True) for name in ("Search", "Model", "Folder"))
    expect(page.locator(TITLES)).to_have_count(5)
    for words, titles in {"CAFE": ["Café"], "v3 ink": ["ink"], "ink": ["ink", "ink-half"], ".*": []}.items():
        search.fill(words)
        expect(page.locator(TITLES)).to_have_text(titles)
    expect(page.get_by_role("status")).to_have_text("Nothing matches.")
    search.fill("")
    model.select_option("SDXL")
    expect(page.locator(TITLES)).to_have_text(["xl"])
    model.select_option("All models")
    folder.select_option("styles/")
    expect(page.locator(TITLES)).to_have_text(["ink", "ink-half"])
    search.fill("half")
    expect(page.get_by_role("status")).to_have_text("1 of 5 cards")


def test_duplicates_and_problems_have_their_own_views(downloads, visit):
    page = visit(downloads)
    page.get_by_role("button", name="Duplicates 1").click()
    expect(page.locator("#list h2")).to_have_text(["The same vectors at another precision", "ink", "ink-half"])
    page.get_by_role("button", name="Problems 1").click()
    expect(page.locator("#list > *")).to_contain_text(["1 file damaged or incomplete", "broken.pt is empty"])


def test_everything_works_by_keyboard(downloads, visit):
    page = visit(downloads)
    keys, large = page.keyboard, page.get_by_role("dialog")
    keys.press("/"), keys.type("ink")
    stops = []
    for _ in range(7):
        keys.press("Tab")
        stops.append(page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText"))
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    assert stops == ["Model", "Folder", "All 2", "Duplicates 1", "Problems 0", "ink", "Copy ink"]
    keys.press("Enter")
    expect(page.locator(":focus")).to_have_text("Copied")
    keys.press("Shift+Tab"), keys.press("Enter")
    expect(large).to_contain_text("anything-v3")
    keys.press("ArrowRight")
    expect(large).to_have_accessible_name("ink-half")
    keys.press("Escape")
    expect(page.locator(":focus")).to_have_text("ink-half")
    keys.press("/"), keys.press("ControlOrMeta+a"), keys.type("pasted "), keys.press("ControlOrMeta+v")
    expect(page.locator(":focus")).to_have_value("pasted ink")


@pytest.mark.parametrize(("device", "columns"), [(DESKTOP, 4), (PHONE, 1)], ids=["desktop", "phone"])
def test_nothing_is_wider_than_the_screen(device, columns, downloads, visit):
    page, width = visit(downloads, **device), device["viewport"]["width"]
    assert len({card.bounding_box()["x"] for card in page.locator("article").all()}) == columns
    for name in ("Duplicates", "Problems", "All", "W" * 150):
        page.get_by_role("button", name=name).first.click()
        boxes = page.eval_on_selector_all("body *", "all => all.map(one => one.getBoundingClientRect().toJSON())")
        assert min(box["left"] for box in boxes) >= 0 and max(box["right"] for box in boxes) <= width
    expect(page.get_by_role("button", name="Close")).to_be_in_viewport(ratio=1)


def test_names_and_descriptions_stay_text(run, tmp_path, visit):
    write(tmp_path / "in/<i>/a.safetensors", {MARKUP: vectors(1)}, {"<b>key": MARKUP})
    write(tmp_path / "in/<i>/a.txt", MARKUP.encode())
    write(tmp_path / "in/<u>\udcff.pt", b"")
    Registry("store").publish(vectors(3), "look", description=MARKUP)
    run("gallery", "in", "--registry", "store", "--output", "out", "--title", MARKUP)
    page = visit(tmp_path / "out/index.html")
    expect(page.locator("h1, #list .description")).to_have_text([MARKUP] * 3)
    page.locator(".open").first.click()
    expect(page.locator("dialog :is(code, dd:last-child)")).to_have_text([MARKUP] * 2)
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Problems").click()
    expect(page.locator(".problem")).to_contain_text("<u>")
    assert page.title() == MARKUP and page.locator("img, b, i, u").count() == 0


def test_it_opens_from_a_bucket(run, s3, visit):
    run("gallery", toy.EMBEDDINGS, "--output", "out", "--model", "toy", "--steps", 1)
    for path in Path("out").rglob("*.*"):
        headers = {"ContentType": mimetypes.guess_type(path)[0], "ACL": "public-read"}
        s3.client.upload_file(str(path), s3.name, path.as_posix(), ExtraArgs=headers)
    expect_loaded(visit(f"{s3.endpoint}/{s3.name}/out/index.html").locator("img"), 4)


def test_a_page_from_plain_data_has_its_headline_its_best_card_and_placeholders(tmp_path, visit):
    for name in ("loss.png", "50% #1?.png"):
        Image.new("RGB", (60, 40), "teal").save(tmp_path / name)
    steps = [
        Card("Step 1", [Picture("50% #1?.png")], facts={"2": "second", "1": "first"}, best=True),
        Card("Step 2", [Picture("later.png")]),
    ]
    page = visit(write_page(tmp_path, "A run", steps, headline=Picture("loss.png", caption="The loss")))
    expect(page.locator("article").last).to_contain_text("Not drawn yet")
    expect_loaded(page.locator("img"), 2)
    expect(page.locator(".best :is(h2, li, dd)")).to_have_text(["Step 1", "best", "second", "first"])
    assert page.get_by_role("button").all_inner_texts() == ["Step 1", "Step 2"]


def test_5000_cards_are_built_as_they_are_reached_and_all_are_searched(tmp_path, visit):
    page = visit(write_page(tmp_path, "Many", [Card(f"look-{number}") for number in range(5000)]))
    first = page.locator("article").count()
    assert first < 200
    page.keyboard.press("End")
    expect(page.locator(TITLES).nth(first)).to_have_text(f"look-{first}")
    page.get_by_label("Search").fill("look-4999")
    expect(page.locator(TITLES)).to_have_text(["look-4999"])
