"""A document is its pages' pictures, through every API."""

import base64

import pytest

import epd
from tests.api.gateways import KEY, tokens_of
from tests.api.test_every_api import with_file_in_each_api
from tests.support.documents import file_part, pdf_file, scanned_page, text_page, tiff_file
from tests.support.requests import chat, picture, user


def pdf_of(images):
    return pdf_file([scanned_page(image) for image in images])


def pages(selection):
    return {"media_io_kwargs": {"document": {"pages": selection}}}


@pytest.mark.parametrize("write", [pdf_of, tiff_file])
def test_pages_give_the_bits_of_the_same_pixels_sent_as_pictures(api, write):
    images = [picture(900), picture(901, 96, 192), picture(902)]
    expected = api.cold(chat("Read", *images, "What?"))
    for part in (file_part(write(images)), write(images)):
        reply = api.cold(chat("Read", part, "What?"))
        assert reply.bits == expected.bits
        assert reply.stats["media_sizes"] == expected.stats["media_sizes"]
    chosen = api.cold(chat(write(images), "What?", **pages("3, 1")))
    assert chosen.bits == api.cold(chat(images[0], images[2], "What?")).bits


@pytest.mark.parametrize(("write", "seed"), [(pdf_of, 910), (tiff_file, 920)])
def test_after_one_page_of_five_changes_only_its_units_are_encoded(api, write, seed):
    images = [picture(seed + number) for number in range(5)]
    assert api.ask(chat(file_part(write(images)), "What?")).encoded == 5 * 9
    assert api.ask(chat("And who?", file_part(write(images)))).encoded == 0
    images[1] = picture(seed + 5)
    revised = chat(file_part(write(images)), "What?")
    with api.counting() as work:
        reply = api.ask(revised)
    assert reply.encoded == work["encoded_units"] == 9
    assert reply.bits == api.cold(revised).bits


def test_every_api_reads_the_same_pages(api, grpc_address, media_folder):
    images = [picture(930), picture(931), picture(932)]
    (path := media_folder / "report.pdf").write_bytes(data := pdf_of(images))
    expected = api.ask(chat(*images[1:], "What?", return_token_ids=True))
    tokens = tokens_of(api, chat(*images[1:], "What?"))
    by_url = {"type": "input_file", "file_url": path.as_uri()}
    bodies = with_file_in_each_api(data).items()
    for route, body in [*bodies, ("/v1/responses", {"input": [user(by_url, "What?")]})]:
        options = {"max_tokens": 1, "return_token_ids": True, "return_stats": True}
        reply = api.http.post(route, json=body | options | pages("2-")).json()
        assert (reply["prompt_token_ids"], reply["stats"]["units_encoded"]) == (tokens, 0)
    assert tokens_of(api, chat(file_part(data, pages="2-3"), "What?", **pages(1))) == tokens
    with epd.Client(grpc_address, api_key=KEY) as client:
        options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
        reply = client.chat(path, "What?", **options, **pages("2-"))
    assert (reply.text, reply.usage.units_encoded) == (expected.text, 0)
    assert reply.usage.prompt_tokens == len(tokens)


def test_a_tools_result_may_be_a_document(api):
    def tokens(*blocks):
        call = {"type": "tool_use", "id": "a", "name": "fetch", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
        messages = [user("Fetch it."), {"role": "assistant", "content": [call]}, user(result)]
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
        response = api.http.post("/v1/messages", json=body)
        assert response.status_code == 200, response.text
        return response.json()["prompt_token_ids"]

    def block(kind, data):
        return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}}

    images = [picture(940), picture(941, 96, 192)]
    as_images = (block("image", tiff_file([image])) for image in images)
    assert tokens(block("document", pdf_of(images))) == tokens(*as_images)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (pdf_file([text_page("a")], locked=True), {}, "locked with a password"),
        (pdf_file([text_page("a"), None, text_page("c")]), {}, "Page 2 of the PDF"),
        (pdf_file([text_page("a")] * 129), {}, "129 pages are more than the limit of 128 (--max-p"),
        (pdf_file([text_page("a")] * 2), pages("1-3"), "Page 3 is asked for, but the document"),
    ],
    ids=["locked", "a lost page", "too many", "past the end"],
)
def test_a_refusal_names_its_cause_and_its_part(api, data, options, cause):
    error = api.refusal(chat("What?", file_part(data), **options))
    assert cause in error["message"] and error["param"] == "messages[0].content[1].file"


def test_pages_count_as_images(narrow):
    two = tiff_file([picture(0, 32, 32)] * 2)
    assert narrow.ask(chat(two, "What?")).tokens
    error = narrow.refusal(chat(two, picture(0, 32, 32), "What?"))
    assert "3 images are more than the limit of 2 (--limit-mm-per-prompt)" in error["message"]


def test_a_document_past_the_context_is_refused_with_advice(api):
    error = api.refusal(chat(tiff_file([picture(0)] * 127), "What?"))
    assert error["code"] == "context_length_exceeded" and "has 127 pages" in error["message"]
