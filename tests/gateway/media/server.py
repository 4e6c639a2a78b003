"""A web server on loopback that serves files, and misbehaves on request.

A gateway reaches it with `--allowed-media-domains 127.0.0.1`:

    with FileServer() as server:
        url = server.add("/cat.jpg", data)
"""

import ssl
import subprocess
import threading
from contextlib import suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    path: str
    headers: Message
    client_port: int


class FileServer:
    """Each `add*` method returns the URL of what it added. Other paths answer 404."""

    def __init__(self, certificate=None):
        self.requests = []
        self.server_names = []  # from the TLS handshakes
        self._routes = {}
        self._closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self._scheme = "https" if certificate else "http"
        self.port = self._server.server_address[1]
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            context.sni_callback = lambda _, name, __: self.server_names.append(name)
            self._server.socket = context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def url(self, path, host="127.0.0.1"):
        return f"{self._scheme}://{host}:{self.port}{path}"

    def add(self, path, body, status=200, headers=None):
        return self.add_handler(path, lambda handler: handler.reply(body, status, headers))

    def add_redirect(self, path, location, status=302):
        return self.add(path, b"", status, {"Location": location})

    def add_silence(self, path):
        return self.add_handler(path, lambda _: self._closing.wait())

    def add_endless(self, path, chunk, pause_s=0):
        def stream(handler):
            handler.send_response(200)
            handler.end_headers()
            while not self._closing.wait(pause_s):
                handler.wfile.write(chunk)

        return self.add_handler(path, stream)

    def add_handler(self, path, handle):
        self._routes[path] = handle
        return self.url(path)

    def _answer(self, handler):
        self.requests.append(Received(handler.path, handler.headers, handler.client_address[1]))
        if handle := self._routes.get(handler.path.partition("?")[0]):
            handle(handler)
        else:
            handler.reply(b"<html>Not found</html>", 404)


def make_certificate(directory, name="localhost"):
    """Returns a file with a self-signed certificate for `name`, and its key."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    command = (
        "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 "
        f"-subj /CN={name} -addext subjectAltName=DNS:{name}"
    ).split()
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    certificate.write_text(certificate.read_text() + key.read_text())
    return certificate


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # clients hang up on purpose
            super().handle()

    def do_GET(self):
        self.server.answer(self)

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
