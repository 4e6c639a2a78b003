import shutil

import pytest

from tests.support import families
from tests.support.hooks import Gate
from tests.support.stack import Fleet

MAX_BODY_BYTES = 12 << 20
PHONE = {"width": 390, "height": 740}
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
def _encoding(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def encoding(_encoding):
    """The encoder's gate. While it is shut, a new picture gets no first token."""
    yield _encoding
    _encoding.open()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, _encoding):
    model = tmp_path_factory.mktemp("video")
    families.smolvlm(model)
    flags = {"api_key": "open sesame", "max_body_bytes": MAX_BODY_BYTES}
    flags["max_batched_patches"] = 1  # so that the gate lets through one tile at a time
    with Fleet(model).with_workers("e/p/d", {"e": _encoding}, **flags) as fleet:
        yield fleet


@pytest.fixture
def page(browser, fleet):
    """A new tab on the page. It must raise nothing, break no policy and talk to nobody else."""
    page = browser.new_context().new_page()
    page.set_default_timeout(60_000)
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(fleet.url)
    yield page
    page.context.close()
    assert faults == []
    assert [url for url in urls if not url.startswith((f"{fleet.url}/", "data:"))] == []


@pytest.fixture
def chat(page, fleet):
    """The page with its key entered."""
    page.get_by_label("API key").fill(fleet.flags["api_key"])
    page.keyboard.press("Enter")
    page.locator("#message:focus").wait_for()
    page.get_by_label("Max tokens").fill("6")
    return page
