import shutil

import pytest

from tests.support.stack import Fleet

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP gpu1 127.0.0.1, MAP other.test 127.0.0.1, "
    "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET, timeout=120_000)


@pytest.fixture(scope="module")
def fleet(tiny_vlm):
    with Fleet(tiny_vlm).with_workers("e/p/d", api_key="open sesame") as fleet:
        yield fleet


@pytest.fixture
def page(browser, fleet):
    """A new tab on the page. It must raise nothing, break no policy and talk to nobody else."""
    page = browser.new_page()
    page.set_default_timeout(60_000)
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(fleet.url)
    yield page
    page.close()
    assert faults == []
    assert [url for url in urls if not url.startswith((f"{fleet.url}/", "data:"))] == []
