"""A real gateway's two public ports: TLS, other sites, stalled uploads and open files."""

import contextlib
import json
import os
import re
import resource
import socket
import subprocess
import sys
from functools import partial

import grpc
import httpx
import psutil
import pytest
from typer.testing import CliRunner

import epd
from epd.errors import StartupError, Unavailable
from epd_cli.main import app
from epd_gateway.api.tls import PublicTls
from epd_gateway.settings import GatewaySettings
from tests.support.certificates import certificate
from tests.support.client import Client, eventually
from tests.support.requests import chat, picture
from tests.support.stack import Fleet, Served

BODY = chat(picture(1), "What is in this picture?")
ONE_BYTE = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"

limit_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE)


@pytest.fixture(scope="module")
def stack(tiny_vlm):
    """Started as from a usual shell, whose soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 8192:
        pytest.skip("the hard limit on open files is too low")
    limit_files((8192, hard))
    usual = partial(limit_files, (1024, 8192))
    with Fleet(tiny_vlm).with_workers("epd", hooks={"epd": usual, "gateway": usual}) as fleet:
        yield fleet


@contextlib.contextmanager
def connections(port, count, data=b""):
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
        yield


def test_stalled_uploads_and_more_connections_than_1024_keep_nobody_out(stack, cold):
    gateway, worker = stack.gateway, stack.one("epd")
    with connections(gateway.port, 1200, ONE_BYTE), connections(worker.port, 1200):
        for service in (gateway, worker):
            eventually(lambda process=psutil.Process(service.pid): process.num_fds() > 1200)  # noqa: B008
        assert Client(stack.url).ask(BODY).bits == cold(BODY).bits
        assert len(stack.add_gateway().workers()) == 1
    assert "may open only" not in gateway.log()


def test_under_a_low_hard_limit_the_gateway_lowers_its_own_and_says_so(stack, cold):
    client = stack.add_gateway(prepare=partial(limit_files, (600, 600)))
    gateway = stack.services[-1]
    assert "--max-connections is 200 and --max-concurrent-requests 150" in gateway.log()
    with connections(gateway.port, 1000, ONE_BYTE):
        assert Client(client.url).ask(BODY).bits == cold(BODY).bits
    assert "could not be accepted" not in gateway.log()


def test_a_rebound_name_is_refused_and_a_program_behind_a_proxy_is_not(stack):
    program = {"Host": "other.example"}
    assert stack.http.post("/reset_prefix_cache", headers=program).status_code == 200
    for scheme in ("http", "https"):
        page = program | {"Origin": f"{scheme}://other.example"}
        assert stack.http.post("/reset_prefix_cache", headers=page).status_code == 403
    browser = program | {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}
    statuses = [
        stack.http.get(path, headers=browser).status_code for path in ("/cluster", "/metrics")
    ]
    assert statuses == [403, 403]
    assert stack.http.get("/health", headers=browser).status_code == 200


def test_a_bad_certificate_or_key_is_named(tmp_path):
    (key, cert), (other_key, _) = certificate(tmp_path, "a.test"), certificate(tmp_path, "b.test")
    locked, damaged = tmp_path / "locked", tmp_path / "damaged"
    encrypt = ["openssl", "pkey", "-aes256", "-passout", "pass:word", "-in", key, "-out", locked]
    subprocess.run(encrypt, check=True)
    damaged.write_bytes(cert.read_bytes()[:200])
    for files, message in {
        (None, key): "--ssl-keyfile needs --ssl-certfile",
        (tmp_path / "none", key): "cannot read --ssl-certfile",
        (cert, tmp_path / "none"): "cannot read --ssl-keyfile",
        (cert, other_key): "are not a certificate and its key: key values mismatch",
        (cert, locked): "--ssl-keyfile .* is encrypted",
        (cert, None): "are not a certificate and its key",
        (key, cert): "are not a certificate and its key",
        (damaged, key): "are not a certificate and its key",
    }.items():
        with pytest.raises(StartupError, match=message):
            PublicTls.of(GatewaySettings(ssl_certfile=files[0], ssl_keyfile=files[1]))
    flags = ["--ssl-certfile", str(cert), "--ssl-keyfile", str(other_key)]
    for command in (["serve", "--port", "0"], ["gateway", "--workers", "127.0.0.1:1"]):
        result = CliRunner().invoke(app, [*command, str(tmp_path), *flags])
        assert (result.exit_code, "key values mismatch" in result.stderr) == (1, True)


def test_everything_works_over_tls(tiny_vlm, cold, tmp_path, monkeypatch):
    key, cert = certificate(tmp_path, "gateway.test")
    (both := tmp_path / "both.pem").write_bytes(key.read_bytes() + cert.read_bytes())
    flags = ["--topology", "epd", "--device", "cpu", "--api-server-count", 2, "--grpc-port", 0]
    with Served(tiny_vlm, *flags, "--ssl-certfile", both) as served:
        client, address = Client(served.url, None, cert), served.url.removeprefix("https://")
        assert client.ask({**BODY, "stream": True}).bits == cold(BODY).bits
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://{address}/health", trust_env=False)
        pasted = re.search(r"^curl .*^EOF$", served.log(), re.DOTALL | re.MULTILINE)[0]
        answer = subprocess.check_output(["sh", "-c", pasted], env=os.environ | {"no_proxy": "*"})
        assert json.loads(answer)["usage"]["completion_tokens"] > 0

        rpc = client.http.get("/cluster").json()["grpc_address"]
        with epd.Client(rpc, credentials=grpc.ssl_channel_credentials(cert.read_bytes())) as ours:
            text = ours.chat("Hello", max_tokens=4, temperature=0).text
        assert text == cold(chat("Hello", max_tokens=4, temperature=0)).text
        with epd.Client(rpc) as plain, pytest.raises(Unavailable):
            plain.model()

        def run(*words):
            return CliRunner().invoke(app, [*words, "--url", address], catch_exceptions=False)

        assert "without TLS?" in run("status").stderr
        untrusted = CliRunner().invoke(app, ["status", "--url", served.url])
        assert "Give its certificate as --ssl-certfile" in untrusted.stderr
        monkeypatch.setenv("EPD_SSL_CERTFILE", str(cert))
        monkeypatch.setenv("EPD_MAX_TOKENS", "2")
        monkeypatch.chdir(tmp_path)
        (tmp_path / "photos").mkdir()
        picture(1).save("photos/one.png")
        for words in (["status"], ["chat", "Hello"], ["batch", "photos", "--prompt", "What?"]):
            assert run(*words).exit_code == 0
        subprocess.run([sys.executable, "-m", "epd_cli.probe", "--gateway", address], check=True)
        socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)).close()  # a TCP probe
        assert client.is_healthy() and "Traceback" not in served.log()
