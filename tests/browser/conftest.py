"""Fixtures for the built book. `make test` builds it first."""

import os
import re
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect, sync_playwright

from topk.lab.paths import get_build_directory

expect.set_options(timeout=30_000)  # A long page can exceed the default of 5 s on a busy CPU.


class SilentRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def site_directory():
    return get_build_directory("book") / "_build" / "html"


@pytest.fixture(scope="module")
def site_url(site_directory):
    handler = partial(SilentRequestHandler, directory=site_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    executable = os.environ.get("TOPK_BROWSER") or shutil.which("chromium")
    if not executable:
        pytest.skip("needs chromium on PATH, or TOPK_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(executable) or executable)


@pytest.fixture(scope="module")
def context(browser, site_url):
    """A phone 390 px wide, in dark mode. Tests share it, because its first page loads slowly."""
    options = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    with browser.new_context(base_url=site_url, has_touch=True, **options) as context:
        yield context


@pytest.fixture
def page(context, site_url):
    """A new page. An external or failed request fails the test."""
    failed_urls = []

    def abort_request(route):
        failed_urls.append(route.request.url)
        route.abort()

    with context.new_page() as page:
        page.route(re.compile(f"^(?!{re.escape(site_url)})"), abort_request)
        page.on("response", lambda reply: reply.status < 400 or failed_urls.append(reply.url))
        yield page
    assert failed_urls == []
