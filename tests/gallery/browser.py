"""The system's Chromium, driven by Playwright."""

import os
import shutil

_NAMED = os.environ.get("TI_LOADER_CHROMIUM")
_NAMES = [_NAMED] if _NAMED else ["chromium", "chromium-browser", "google-chrome"]
CHROMIUM = next(filter(None, map(shutil.which, _NAMES)), None)
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


def launch(playwright):
    """It looks up no host, so it reaches nothing but files and this machine."""
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
    return playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
