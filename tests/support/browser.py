"""The system's Chromium, through Playwright."""

import shutil
from contextlib import contextmanager

import pytest

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
# The headless shell comes first, because it opens a page with much less CPU.
PROGRAMS = ("chromium-headless-shell", "chromium", "google-chrome")


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if not path:
        pytest.skip("needs chromium or google-chrome")
    api = pytest.importorskip("playwright.sync_api", reason="needs the extra `browser`")
    with api.sync_playwright() as playwright:
        # Playwright itself turns off the browser's background traffic.
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def opened(browser, path, viewport=DESKTOP, *, first=None, **options):
    """`first` is a script that runs before the page's own. Any error in those fails the test."""
    page, errors = browser.new_page(viewport=viewport, **options), []
    page.on("pageerror", lambda error: errors.append(error))
    try:
        if first:
            page.add_init_script(first)
        page.goto(path.as_uri())
        yield page
    finally:
        page.close()
    assert errors == []


def serious_violations(page):
    from axe_playwright_python.sync_playwright import Axe

    return [
        (one["id"], [node["html"] for node in one["nodes"][:3]])
        for one in Axe().run(page).response["violations"]
        if one["impact"] in ("serious", "critical")
    ]
