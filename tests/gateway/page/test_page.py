"""The page in headless Chromium, on a fleet that demands an API key."""

import itertools
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.gateway.page.actions import (
    CHAT,
    HTML,
    ask,
    bring,
    enter_key,
    expect,
    figure,
    pick,
    send,
    steer,
)
from tests.gateway.page.conftest import PHONE
from tests.support.client import eventually
from tests.support.requests import file_of, picture


def test_the_files_need_no_key_and_come_with_a_strict_policy(fleet):
    with httpx.Client(base_url=fleet.url, trust_env=False) as stranger:
        policy = stranger.get("/").raise_for_status().headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert stranger.get("/page/main.js").headers["content-type"].startswith("text/javascript")
        assert stranger.get("/page/routes.py").status_code == 404
        for path in ("/cluster", "/page/..%2Froutes.py"):  # neither is the page's
            assert stranger.get(path).status_code == 401


def test_the_key_is_asked_for_checked_and_kept_for_the_tab(page, fleet):
    enter_key(page, "wrong ☃")
    expect(page.locator("#key-note")).to_contain_text("The gateway refused that key")
    expect(page.locator("#workers li")).to_have_count(0)
    enter_key(page, fleet.flags["api_key"])
    expect(page.locator("#health")).to_have_text("Ready")
    page.reload()
    expect(page.locator("#model")).to_contain_text("tiny")
    expect(page.locator("#workers .id")).to_have_text(
        [fleet.workers(role)[0]["id"] for role in ("encoder", "prefill", "decode")]
    )
    expect(page.get_by_label("API key")).to_be_hidden()


def test_a_chat_about_a_picture_shows_what_was_encoded_and_reused_and_where(chat, fleet):
    pick(chat, "noise.png", file_of(picture(1)))
    first = ask(chat, "What is this?")
    answer = fleet.ask(first).text
    assert chat.locator(".answer").text_content() == answer
    expect(chat.locator(".lane .stage")).to_have_text(["encode", "prefill", "transfer", "decode"])
    expect(chat.locator(".lane .id")).to_have_text(
        [fleet.workers(role)[0]["id"] for role in ("encoder", "prefill", "decode", "decode")]
    )
    expect(chat.locator(".lane.encode .bar:not(.reused)")).to_have_count(9)

    second = ask(chat, "And then?")
    assert second["messages"][:2] == [*first["messages"], {"role": "assistant", "content": answer}]
    expect(figure(chat, "Tiles encoded")).to_have_text("0")
    expect(figure(chat, "Tiles reused")).to_have_text("9")
    chat.locator(".receipt").first.press("Enter")
    expect(figure(chat, "Tiles encoded")).to_have_text("9")

    chat.get_by_role("button", name="New chat").click()
    pick(chat, "same.png", file_of(picture(1)))
    assert len(ask(chat, "What is that?")["messages"]) == 1


@pytest.mark.parametrize(("event", "seed"), [("drop", 2), ("paste", 3)])
def test_a_picture_can_be_dropped_or_pasted_and_sent_at_low_detail(chat, event, seed):
    bring(chat, event, dict.fromkeys(["kept", "unwanted"], file_of(picture(seed, 64, 48))))
    chat.get_by_role("button", name="Remove unwanted").click()
    chat.get_by_label("Detail").select_option("low")
    assert len(ask(chat, "")["messages"][0]["content"]) == 1
    expect(chat.locator(".question figcaption")).to_have_text("kept")
    expect(figure(chat, "Tiles encoded")).to_have_text("1")


def test_model_output_messages_and_file_names_stay_text(chat):
    pick(chat, HTML, file_of(picture(4)))
    expect(chat.locator("#attachments figcaption")).to_have_text(HTML)
    steer(chat, structured_outputs={"choice": [HTML]}, max_tokens=100)
    ask(chat, HTML)
    expect(chat.locator("#turns").locator("figcaption, p")).to_have_text([HTML] * 3)
    expect(chat.locator("b, img[src=x]")).to_have_count(0)
    assert chat.title() == "epd"


@pytest.mark.parametrize("width", [320, PHONE["width"], 600, 1020])
def test_the_timeline_is_readable_in_a_narrow_window(chat, width):
    chat.set_viewport_size(PHONE | {"width": width})
    pick(chat, f"{'long' * 30}.png", file_of(picture(5)))
    ask(chat, "What is this?")
    ticks = [tick.bounding_box() for tick in chat.locator(".axis span").all()]
    assert len(ticks) > 1
    for left, right in itertools.pairwise(ticks):
        assert left["x"] + left["width"] + 4 < right["x"]
    axis, tracks = (chat.locator(name).first.bounding_box() for name in (".axis", ".tracks"))
    assert (axis["x"], axis["width"]) == (tracks["x"], tracks["width"])
    assert axis["width"] > 200
    assert chat.evaluate("document.documentElement.scrollWidth") == width
    assert chat.locator("#turns").evaluate("log => log.scrollWidth == log.clientWidth")


def test_load_is_live_and_stop_ends_the_work(chat, fleet):
    fleet.one("p").pause()  # so that the request cannot end by itself
    try:
        send(chat, "x y " * 100)
        expect(chat.locator("#workers li.decode .load")).to_contain_text("1 running")
        chat.get_by_role("button", name="Stop").click()
        expect(chat.locator("#turns")).to_contain_text("Stopped")
        expect(chat.locator("#workers li.decode .load")).to_contain_text("0 running")
    finally:
        fleet.one("p").resume()
    fleet.admit(fleet.one("p"))
    fleet.assert_drains()


def test_a_worker_that_changes_its_role_is_shown_in_the_new_one(chat, fleet):
    worker = fleet.add("auto")
    try:
        expect(chat.locator("#moves li")).to_contain_text("encoder+prefill+decode → ")
        [role] = next(each["accepting"] for each in fleet.workers() if each["moves"])
        expect(chat.locator(f"#workers li.{role}", has_text="auto-")).to_contain_text(role)
        expect(chat.locator(f"#workers li.{role}")).to_have_count(2)
    finally:
        worker.kill()
    expect(chat.locator("#moves li")).to_have_count(0)


def test_an_answer_that_breaks_off_is_an_error(chat):
    chunk = json.dumps({"choices": [{"delta": {"content": "Half"}}]})
    endings = {"": "The connection broke", 'data: {"error": {"message": "<b>no"}}\n\n': "<b>no"}
    for ending, shown in endings.items():
        body = f"data: {chunk}\n\n{ending}"
        chat.route(CHAT, lambda route, _, body=body: route.fulfill(body=body), times=1)
        assert len(send(chat, "Go on")["messages"]) == 1
        expect(chat.locator("article").last.get_by_role("alert")).to_contain_text(shown)
        expect(chat.locator(".answer").last).to_have_text("Half")


def test_thinking_is_shown_apart_and_sent_back(chat, fleet):
    def answer_with(*deltas):
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in [*chunks, totals])
        chat.route(CHAT, lambda route: route.fulfill(body=f"{body}data: [DONE]\n\n"), times=1)

    *_, totals = fleet.events({"prompt": "x", "max_tokens": 1, "return_stats": True})
    answer_with({"reasoning_content": "Hm, "}, {"reasoning_content": HTML}, {"content": "Yes"})
    ask(chat, "Well?")
    expect(chat.locator(".answer").last).to_have_text("Yes")
    expect(chat.locator(".thinking p")).to_be_hidden()
    chat.get_by_text("Thinking").click()
    expect(chat.get_by_text(f"Hm, {HTML}")).to_be_visible()
    reply = {"role": "assistant", "content": "Yes", "reasoning_content": f"Hm, {HTML}"}
    assert ask(chat, "Sure?")["messages"][1] == reply


class HostChangingProxy(BaseHTTPRequestHandler):
    """As nginx is by default."""

    def do_GET(self):
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.upstream.request(self.command, self.path, headers=headers, content=body)
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.content)

    do_POST = do_GET


def test_without_a_key_it_works_by_a_local_name_and_other_sites_do_not(browser, fleet, background):
    keyless = fleet.add_gateway(api_key=None)
    gateway = fleet.services[-1]
    with (
        browser.new_page() as page,
        ThreadingHTTPServer(("127.0.0.1", 0), HostChangingProxy) as proxy,
    ):
        proxy.upstream = keyless.http
        background(proxy.serve_forever)
        for port in (gateway.port, proxy.server_port):
            page.goto(f"http://gpu1:{port}/")
            expect(page.locator("#health")).to_have_text("Ready")
            page.get_by_label("Max tokens").fill("2")
            ask(page, "Hello")
        proxy.shutdown()

        page.goto(f"http://other.test:{gateway.port}/")  # stands for a page that was rebound
        expect(page.locator("#health")).to_contain_text("--allowed-origins")
        page.goto(f"http://other.test:{gateway.port}/health")  # which has no policy of its own
        status = "([url, options]) => fetch(url, options).then(reply => reply.status)"
        assert page.evaluate(status, ["/cluster", {}]) == 403
        posing = {"method": "POST", "headers": {"X-Epd-Page": "1"}}
        assert page.evaluate(status, ["/reset_prefix_cache", posing]) == 403
        page.evaluate(status, [f"{keyless.url}/tokenize", {"method": "POST", "mode": "no-cors"}])
        eventually(lambda: '"POST /tokenize": 403' in gateway.log())
