"""The built site, served on localhost under a sub-path, and a real browser to read it."""

import os
import shutil
import threading
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from tests.reader.built_site import DESKTOP, SITE
from tests.reader.searching import search_in_place

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        if self.path != "/favicon.ico":
            return super().do_GET()
        # The browser asks the host for this by itself, and would log its absence as an error.
        self.send_response(HTTPStatus.NO_CONTENT)
        self.end_headers()

    def end_headers(self):
        self.send_header("Cache-Control", "max-age=3600")
        super().end_headers()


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
        # Not with Playwright's routes, which switch the browser's cache off.
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        yield playwright.chromium.launch(executable_path=path, args=flags)


class Visitor:
    """Opens pages, and notes whatever logs an error, is missing, or leaves the site."""

    def __init__(self, browser, base_url):
        self.browser, self.base_url, self.problems, self.tabs = browser, base_url, [], {}

    def new_tab(self, **options):
        context = self.browser.new_context(**options)
        note = self.problems.append
        context.on("request", lambda r: r.url.startswith(self.base_url) or note(f"left: {r.url}"))
        context.on("console", lambda m: m.type == "error" and note(m.text))
        context.on("weberror", lambda event: note(str(event.error)))
        context.on("response", lambda r: r.status >= 400 and note(f"missing: {r.url}"))
        return context.new_page()

    def visit(self, name, viewport=DESKTOP, suffix="", **options):
        """Visits with the same settings share a tab, which compiles the theme's scripts once."""
        settings = repr((viewport, options))
        if settings not in self.tabs:
            self.tabs[settings] = self.new_tab(viewport=viewport, **options)
        self.tabs[settings].goto(f"{self.base_url}{name}.html{suffix}")
        return self.tabs[settings]


@pytest.fixture(scope="session")
def visitor(browser, base_url):
    return Visitor(browser, base_url)


@pytest.fixture
def no_browser_errors(visitor):
    yield
    problems, visitor.problems[:] = list(visitor.problems), []
    assert not problems


@pytest.fixture
def visit(visitor, no_browser_errors):
    return visitor.visit


@pytest.fixture(scope="session")
def search_tab(visitor, base_url):
    page = visitor.new_tab(viewport=DESKTOP)
    page.goto(f"{base_url}search.html")
    return page


@pytest.fixture
def search(search_tab, no_browser_errors):
    """Searches for a text, and returns the page with the results."""
    return partial(search_in_place, search_tab)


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
