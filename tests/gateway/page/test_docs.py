"""/docs and the page in a browser that can reach nothing but a proxy in front of the gateway."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect

PREFIX = "/team/llm"


class PrefixProxy(BaseHTTPRequestHandler):
    """Shows the gateway only under the prefix, which it takes off."""

    def do_GET(self):
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        reply = self.server.upstream.get(self.path.removeprefix(PREFIX))
        self.send_response(reply.status_code)
        for name in {"content-type", "content-security-policy"} & reply.headers.keys():
            self.send_header(name, reply.headers[name])
        self.end_headers()
        return self.wfile.write(reply.content)


def test_docs_and_the_page_work_behind_a_prefix_and_ask_nobody_else(browser, fleet, background):
    gateway = fleet.add_gateway(api_key=None, root_path=PREFIX)
    with browser.new_page() as page, ThreadingHTTPServer(("127.0.0.1", 0), PrefixProxy) as proxy:
        proxy.upstream = gateway.http
        background(proxy.serve_forever)
        root = f"http://127.0.0.1:{proxy.server_port}{PREFIX}/"
        urls, faults = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        try:
            page.goto(f"{root}docs")
            page.locator('[data-path="/version"]').click()
            page.get_by_role("button", name="Try it out").click()
            page.get_by_role("button", name="Execute").click()
            expect(page.locator(".live-responses-table")).to_contain_text('"version"')
            page.goto(root)
            expect(page.locator("#health")).to_have_text("Ready")
            assert faults == []
        finally:
            proxy.shutdown()
    assert f"{root}version" in urls
    assert [url for url in urls if not url.startswith((root, "data:"))] == []
