"""The fixture `visit`, for a page in headless Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.gallery.browser import CHROMIUM, DESKTOP, launch


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must end before other modules' tests begin."""
    if not CHROMIUM:
        pytest.fail("Chromium is missing. Run `make chromium`, or set TI_LOADER_CHROMIUM to its path.", pytrace=False)
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def visit(browser):
    """Open a page. The test fails if the page has a script error, breaks its policy, or asks for anything outside."""
    contexts, faults = [], []

    def visit(place, **device):
        url = place if isinstance(place, str) else Path(place).resolve().as_uri()
        contexts.append(browser.new_context(**device or DESKTOP))
        page, home = contexts[-1].new_page(), url.rpartition("/")[0] + "/"
        page.set_default_timeout(10_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((home, "data:")) or faults.append(request.url))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
