"""What a person does on the page."""

import json
import mimetypes

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect

CHAT = "**/v1/chat/completions"
HTML = '<img src=x onerror="document.title=1"><b>&amp;'


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def pick(page, name, content):
    kind = mimetypes.guess_type(name)[0] or "image/png"
    with page.expect_file_chooser() as chooser:
        button(page, "Add file").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": content})
    expect(attached(page).last).to_have_text(name)


def bring(page, event, files):
    """Drops or pastes `files`, which are contents by name."""
    script = """([kind, files]) => {
        const data = new DataTransfer();
        for (const [name, type, bytes] of files) {
            data.items.add(new File([new Uint8Array(bytes)], name, { type }));
        }
        const init = { dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true };
        document.body.dispatchEvent(new (kind == "drop" ? DragEvent : ClipboardEvent)(kind, init));
    }"""
    described = [[name, mimetypes.guess_type(name)[0] or "", list(files[name])] for name in files]
    page.evaluate(script, [event, described])


def send(page, text):
    """Returns the request's body."""
    with page.expect_request(CHAT) as request:
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
    return request.value.post_data_json


def ask(page, text):
    receipts = page.locator(".receipt")
    before = receipts.count()
    body = send(page, text)
    expect(receipts).to_have_count(before + 1)
    return body


def steer(page, **fields):
    """Adds fields to the page's next request, to choose what the model does."""

    def add(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route(CHAT, add, times=1)


def attached(page):
    return page.locator("#attachments figcaption")


def last_error(page):
    return page.locator("article").last.get_by_role("alert")


def figure(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")
