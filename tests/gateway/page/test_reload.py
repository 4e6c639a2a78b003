"""What a tab keeps across a reload, and what the browser is left with."""

import time

from tests.gateway.page.actions import (
    ask,
    attached,
    button,
    enter_key,
    expect,
    figure,
    last_error,
    pick,
    send,
)
from tests.support.client import eventually
from tests.support.requests import file_of, picture

STORED_FILES = """async () => {
    const done = (request) => new Promise((r) => (request.onsuccess = () => r(request.result)));
    const database = await done(indexedDB.open("epd"));
    return done(database.transaction("files").objectStore("files").count());
}"""


def open_tab(context, fleet, days_later=0):
    tab = context.new_page()
    tab.clock.set_system_time(time.time() + days_later * 24 * 3600)
    tab.goto(fleet.url)
    enter_key(tab, fleet.flags["api_key"])
    expect(tab.locator("#health")).to_have_text("Ready")
    return tab


def test_the_chat_the_draft_and_the_settings_are_kept_for_that_tab(chat, fleet):
    large = file_of(picture(40, 1500, 1200), "BMP")
    assert len(large) > 5 << 20  # which is all that sessionStorage holds
    chat.get_by_label("Detail").select_option("low")
    pick(chat, "large.bmp", large)
    first = ask(chat, "What is this?")
    pick(chat, "next.png", file_of(picture(41)))
    chat.get_by_label("Message").fill("And this?")
    before = chat.locator("#turns").inner_text()

    chat.reload()
    expect(chat.locator(".question img")).to_be_visible()
    assert chat.locator("#turns").inner_text() == before
    expect(figure(chat, "Tiles encoded")).to_have_text("1")
    expect(attached(chat)).to_have_text(["next.png"])
    for label, value in {"Detail": "low", "Max tokens": "6", "Message": "And this?"}.items():
        expect(chat.get_by_label(label)).to_have_value(value)
    assert ask(chat, "And this?")["messages"][0] == first["messages"][0]
    expect(figure(chat, "Tiles reused")).to_have_text("1")

    other = open_tab(chat.context, fleet)
    expect(other.locator("article")).to_have_count(0)
    expect(other.get_by_label("Detail")).to_have_value("high")
    assert chat.evaluate(STORED_FILES) == 2
    button(chat, "New chat").click()
    eventually(lambda: chat.evaluate(STORED_FILES) == 0)
    chat.reload()
    expect(chat.get_by_label("Detail")).to_have_value("low")
    expect(chat.locator("article")).to_have_count(0)


def test_a_reload_stops_the_running_turn_and_hands_it_back_once(chat, encoding):
    encoding.shut()
    pick(chat, "noise.png", file_of(picture(42)))
    send(chat, "What is this?")
    for _ in range(2):
        chat.reload()
        expect(chat.locator(".ending")).to_contain_text("left out of the chat")
        expect(attached(chat)).to_have_text(["noise.png"])
        expect(chat.get_by_label("Message")).to_have_value("What is this?")


def test_old_files_are_deleted_and_a_chat_that_lost_one_says_so(chat, fleet):
    pick(chat, "old.png", file_of(picture(43)))
    ask(chat, "What is this?")
    open_tab(chat.context, fleet, days_later=2)
    eventually(lambda: chat.evaluate(STORED_FILES) == 0)
    chat.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # its user comes back
    eventually(lambda: chat.evaluate(STORED_FILES) == 1)

    open_tab(chat.context, fleet, days_later=2)
    eventually(lambda: chat.evaluate(STORED_FILES) == 0)
    chat.reload()
    chat.get_by_label("Message").fill("And now?")
    button(chat, "Send").click()
    expect(last_error(chat)).to_contain_text("no longer has old.png")


def test_where_storage_is_blocked_the_page_works_and_warns(page, fleet):
    page.add_init_script("""for (const name of ["sessionStorage", "indexedDB"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("Blocked"); } });
    }""")
    page.reload()
    enter_key(page, fleet.flags["api_key"])
    page.get_by_label("Max tokens").fill("2")
    pick(page, "noise.png", file_of(picture(44)))
    ask(page, "What is this?")
    expect(page.locator("#storage-note")).to_contain_text("a reload would lose it")
