"""Turns that are stopped or fail: nothing is lost unseen, and the cause is in plain words."""

import re

import pytest

from tests.gateway.page.actions import (
    CHAT,
    HTML,
    ask,
    attached,
    bring,
    button,
    enter_key,
    expect,
    figure,
    last_error,
    pick,
    send,
    steer,
)
from tests.gateway.page.conftest import MAX_BODY_BYTES, PHONE
from tests.support.requests import file_of, letters, picture

NO_PICTURE = b"PK\x03\x04" + bytes(100)


@pytest.mark.parametrize("ending", ["stop", "failure"])
def test_the_files_of_an_unanswered_turn_join_the_next_question(chat, encoding, ending):
    held = []
    if ending == "failure":
        chat.route(CHAT, lambda route: held.append(route), times=1)
    encoding.shut()
    pick(chat, "first.png", file_of(picture(30)))
    first = send(chat, "What is this?")
    pick(chat, "second.png", file_of(picture(31)))
    chat.get_by_label("Message").fill("And these?")
    button(chat, "Stop").click() if ending == "stop" else held[0].abort()
    expect(attached(chat)).to_have_text(["first.png", "second.png"])
    expect(chat.get_by_label("Message")).to_have_value("And these?")
    expect(chat.locator("article")).to_contain_text("This turn is left out of the chat.")
    encoding.open()
    [message] = ask(chat, "And these?")["messages"]
    assert len(message["content"]) == 3
    assert message["content"][0] == first["messages"][0]["content"][0]


@pytest.mark.parametrize("size", [{"width": 1280, "height": 500}, PHONE])
def test_an_error_in_a_long_chat_comes_into_view(chat, size):
    chat.set_viewport_size(size)
    ask(chat, "line\n" * 60)
    held = []
    chat.route(CHAT, lambda route: held.append(route), times=1)
    pick(chat, "bad.png", NO_PICTURE)
    send(chat, "a\nlong\nmessage\nthat\ncomes\nback")
    chat.locator("#turns").evaluate("log => log.scrollTop = 0")
    chat.locator("#workers li").last.scroll_into_view_if_needed()
    held[0].continue_()
    expect(last_error(chat)).to_be_in_viewport(ratio=0.99)


def test_a_new_chat_is_empty(chat, encoding):
    def assert_empty():
        expect(button(chat, "Send")).to_be_enabled()
        expect(chat.locator("article, #attachments li, .lane")).to_have_count(0)
        expect(chat.get_by_label("Message")).to_have_value("")

    pick(chat, "bad.png", NO_PICTURE)
    send(chat, "Refused")
    expect(attached(chat)).to_have_text(["bad.png"])
    button(chat, "New chat").click()
    assert_empty()

    encoding.shut()
    pick(chat, "slow.png", file_of(picture(32)))
    send(chat, "Running")
    button(chat, "New chat").click()
    assert_empty()

    chat.evaluate("addEventListener('drop', () => document.getElementById('clear').click())")
    bring(chat, "drop", {"unread.png": file_of(picture(33, 8, 8))})
    assert ask(chat, "Hello")["messages"] == [
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
    ]


def test_a_double_click_sends_once_and_stops_once(chat, encoding):
    sent = []
    chat.on("request", lambda request: request.method == "POST" and sent.append(request))
    encoding.shut()
    pick(chat, "noise.png", file_of(picture(34)))
    button(chat, "Send").dblclick(delay=50)
    expect(chat.locator(".progress")).to_be_visible()
    button(chat, "Stop").dblclick(delay=50)
    expect(attached(chat)).to_have_text(["noise.png"])
    button(chat, "Send").dblclick(delay=50)
    encoding.open()
    expect(chat.locator(".receipt")).to_have_count(1)
    assert len(sent) == chat.locator("article").count() == 2

    pick(chat, "bad.png", NO_PICTURE)
    button(chat, "Send").click()
    expect(last_error(chat)).to_be_visible()
    button(chat, "Send").dispatch_event("click", {"detail": 2})  # the error came between the two
    button(chat, "Remove bad.png").click()
    ask(chat, "Hello")
    assert len(sent) == 4


@pytest.mark.parametrize("name", [f"{HTML}.png", "archive.zip"])
def test_a_bad_file_is_named_with_the_cause_and_does_not_spoil_the_chat(chat, name):
    ask(chat, "Hello")
    pick(chat, "good.png", file_of(picture(35)))
    pick(chat, name, NO_PICTURE)
    send(chat, "Read these")
    expect(last_error(chat)).to_have_text(re.compile(rf"^{re.escape(name)}: The file is a ZIP"))
    expect(chat.locator("b, img[src=x]")).to_have_count(0)
    expect(chat.get_by_label("Message")).to_have_value("Read these")
    button(chat, f"Remove {name}").click()
    assert len(ask(chat, "Never mind")["messages"]) == 3


def test_too_much_text_or_too_large_a_file_is_explained(chat):
    send(chat, letters(0, 20_000))
    expect(last_error(chat)).to_contain_text("do not fit in the model's context")
    chat.get_by_text("Details").click()
    expect(chat.get_by_text("maximum context length is")).to_be_visible()
    pick(chat, "film.mp4", bytes(MAX_BODY_BYTES))
    send(chat, "Watch")
    expect(last_error(chat)).to_contain_text("files are more than the gateway takes")


def test_a_key_that_is_no_longer_right_is_explained(chat):
    def with_old_key(route):
        route.continue_(headers=route.request.headers | {"authorization": "Bearer old"})

    chat.route("**/*", with_old_key)
    expect(chat.locator("#key-note")).to_contain_text("The gateway refused that key")
    send(chat, "Hello")
    expect(last_error(chat)).to_contain_text("The gateway needs a valid API key")


def test_a_dead_worker_is_told_without_addresses_or_grpc(browser, fleet):
    worker = fleet.start("epd", redis=None)
    gateway = fleet.start("gateway", redis=None, workers=worker.address, worker_wait_s=1)
    worker.wait()
    with browser.new_page() as page:
        page.goto(f"http://{gateway.wait().address}/")
        enter_key(page, fleet.flags["api_key"])
        expect(page.locator("#health")).to_have_text("Ready")
        worker.kill()
        cause = "No prefill or decode or encoder worker is ready"
        expect(page.locator("#health")).to_have_text(cause)
        send(page, "Hello")
        expect(last_error(page)).to_have_text(cause)
        expect(page.locator(".ending details")).to_contain_text(f"{worker.address}: UNAVAILABLE")
    gateway.kill()


def test_a_turn_without_a_timeline_does_not_show_another_turns(chat, encoding):
    shown = chat.locator(".lane, .receipt[aria-pressed=true]")
    ask(chat, "Hello")
    expect(figure(chat, "First token")).to_be_visible()
    encoding.shut()
    pick(chat, "noise.png", file_of(picture(36)))
    send(chat, "Stopped")
    expect(shown).to_have_count(0)
    chat.locator(".receipt").click()
    expect(figure(chat, "First token")).to_be_visible()
    button(chat, "Stop").click()
    expect(shown).to_have_count(0)

    chat.locator(".receipt").click()
    steer(chat, max_tokens=-1)
    send(chat, "Refused")
    expect(last_error(chat)).to_contain_text("Max tokens")
    expect(shown).to_have_count(0)
