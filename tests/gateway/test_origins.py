import socket
from pathlib import Path

import pytest

from epd.status import ForeignOrigin
from epd_gateway.api.origins import Origins
from epd_gateway.settings import GatewaySettings

HERE = "127.0.0.1:8000"
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64)", "accept-language": "en"}
PAGE = {"x-epd-page": "1"}


def passes(headers, **flags):
    try:
        Origins(GatewaySettings(**flags)).check(headers)
    except ForeignOrigin as error:
        assert "--allowed-origins" in str(error)
        return False
    return True


@pytest.mark.parametrize("key", [None, "key"])
@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "https://other.example", "sec-fetch-site": "cross-site"},
        {"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"},
        {"origin": "http://127.0.0.1:3000"},
        {"origin": "null"},
        {"origin": "null", "sec-fetch-site": "same-origin"},
        {"origin": ""},
        {"origin": "http://["},
    ],
)
def test_another_origin_is_refused_unless_it_is_named(headers, key):
    headers = {"host": HERE, **headers}
    assert not passes(headers, api_key=key)
    assert not passes(headers, api_key=key, allowed_origins=("https://app.example",))
    assert passes(headers, api_key=key, allowed_origins=(headers["origin"] + "/",))
    assert passes(headers, api_key=key, allowed_origins=('["*"]',))


@pytest.mark.parametrize(
    "host",
    [HERE, "localhost:1", "[::1]:8000", "192.168.1.5:8000", "gpu1", "GPU1.local:80", "a.home.arpa"],
)
def test_our_page_works_under_an_address_or_a_name_that_nobody_can_register(host):
    assert passes({"host": host, **BROWSER})
    assert passes({"host": host, "origin": f"http://{host}", **BROWSER})
    behind_a_proxy = {"host": "epd:8000", "origin": f"http://{host}", **BROWSER}
    assert passes(behind_a_proxy | PAGE)
    assert not passes(behind_a_proxy)


@pytest.mark.parametrize("name", ["other.example", "localhost.other.example", "127.0.0.1.example"])
@pytest.mark.parametrize("more", [{}, PAGE, {"sec-fetch-site": "same-origin"}])
def test_a_rebound_name_gets_nothing_from_a_gateway_without_a_key(name, more):
    post = {"host": f"{name}:8000", "origin": f"http://{name}:8000", **more}
    get = {"host": f"{name}:8000", **BROWSER}
    for headers in (post, get):
        assert not passes(headers)
        assert not passes(headers, host="0.0.0.0")
        assert passes(headers, api_key="key")
        assert passes(headers, ssl_certfile=Path("cert.pem"))
        assert passes(headers, host=name)
        assert passes(headers, allowed_origins=(f"http://{name}:8000",))


def test_the_machines_own_name_is_ours(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu1.corp.example")
    assert passes({"host": "gpu1.corp.example", "origin": "http://gpu1.corp.example"})


@pytest.mark.parametrize("host", ["llm.example", HERE])
def test_our_page_and_programs_work_behind_a_proxy_with_tls(host):
    assert passes({"host": host, "sec-fetch-site": "none", **BROWSER})
    assert passes({"host": host, "origin": "https://llm.example", "sec-fetch-site": "same-origin"})
    assert passes({"host": host, "user-agent": "OpenAI/Python 2.0"})
    assert passes({"host": host, "user-agent": "Mozilla/5.0 (Windows NT) PowerShell/7.4"})
    assert passes({"host": host, "user-agent": "node", "accept-language": "*"})
