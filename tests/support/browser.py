"""The system's Chromium, driven by Playwright and kept on loopback."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
    "--no-first-run",
]


@asynccontextmanager
async def chromium():
    if not (path := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("the live page's tests need `chromium` on PATH (on Debian: apt-get install chromium)")
    expect.set_options(timeout=20_000)  # A busy machine can miss the default of 5 s.
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=_FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


@asynccontextmanager
async def watched_page(browser, url, *, failed_requests=(), **options):
    """A blank page. By the end it must have asked for nothing outside `url`, and logged no error.

    The browser logs each request that fails; `failed_requests` has the reasons that the test means to cause.
    """
    requested, errors = [], []

    def log(message):
        failed = message.text.startswith("Failed to load resource")
        if message.type == "error" and not (failed and any(why in message.text for why in failed_requests)):
            errors.append(message.text)

    async with await browser.new_context(base_url=url, **options) as context:
        page = await context.new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", log)
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    assert errors == []
    assert [address for address in requested if not address.startswith(url)] == []
