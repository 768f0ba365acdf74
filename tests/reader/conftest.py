"""The built site, served on localhost under a sub-path, and a real browser to read it."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from tests.reader.built_site import DESKTOP, SITE

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def base_url(tmp_path_factory):
    root = tmp_path_factory.mktemp("host")
    (root / "edgewise").symlink_to(SITE)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/edgewise/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    path = os.getenv("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        pytest.fail(f"none of {BROWSERS} is on the path: install one, or set CHROMIUM")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser, base_url):
    """Opens a page. The test fails if anything logs an error, is missing, or leaves the site."""
    problems, contexts = [], []

    def block(route):
        problems.append(f"a request left the site: {route.request.url}")
        route.abort()

    def visit(name, viewport=DESKTOP, **options):
        context = browser.new_context(viewport=viewport, **options)
        contexts.append(context)
        context.route(lambda url: not url.startswith(base_url), block)
        context.on("console", lambda m: m.type == "error" and problems.append(m.text))
        context.on("weberror", lambda event: problems.append(str(event.error)))
        context.on("response", lambda r: r.status >= 400 and problems.append(f"missing: {r.url}"))
        page = context.new_page()
        page.goto(f"{base_url}{name}.html")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def download(visit, tmp_path):
    """Clicks a page's link to a file with that suffix, and saves the file in an empty folder."""

    def download(name, suffix):
        page = visit(name)
        with page.expect_download() as event:
            page.locator(f"article a[download][href$='{suffix}']").click()
        path = tmp_path / event.value.suggested_filename
        event.value.save_as(path)
        return path

    return download
