"""Documents and clips on the page, and the progress of their encoding."""

import pytest

from tests.gateway.page.actions import ask, attached, bring, expect, figure, pick, send
from tests.support.clips import footage, video_file, video_part
from tests.support.documents import file_part, pdf_file, scanned_page
from tests.support.requests import chat as body_of
from tests.support.requests import file_of, picture


def give(page, way, name, content):
    if way == "pick":
        pick(page, name, content)
    else:
        bring(page, way, {name: content})
    expect(attached(page)).to_have_text([name])


@pytest.mark.parametrize(
    ("way", "name"), [("pick", "clip.webm"), ("drop", "clip.webm"), ("paste", "clip")]
)
def test_a_clip_is_answered_as_a_video(chat, fleet, way, name):
    clip = video_file(footage(1, frames=8).frames, container="webm", codec="libvpx")
    give(chat, way, name, clip)
    ask(chat, "What happens?")
    same = fleet.ask(body_of(video_part(clip), "What happens?", max_tokens=6, ignore_eos=False))
    assert chat.locator(".answer").text_content() == same.text
    expect(figure(chat, "Prompt cached")).to_contain_text(f"of {same.usage['prompt_tokens']:,}")
    expect(chat.locator(".question video" if "." in name else ".question .card")).to_be_visible()


@pytest.mark.parametrize("way", ["pick", "drop"])
def test_a_document_is_answered_from_all_its_pages(chat, fleet, way):
    pdf = pdf_file([scanned_page(picture(seed, 48, 48)) for seed in (22, 23)])
    give(chat, way, "report.pdf", pdf)
    ask(chat, "Who signed?")
    same = fleet.ask(body_of(file_part(pdf), "Who signed?", max_tokens=6, ignore_eos=False))
    assert len(same.stats["media_sizes"]) == 2
    assert chat.locator(".answer").text_content() == same.text
    expect(figure(chat, "Prompt cached")).to_contain_text(f"of {same.usage['prompt_tokens']:,}")
    expect(chat.locator(".question .card")).to_have_text("pdf")


def test_progress_counts_the_tiles_that_no_cache_has(chat, encoding):
    pick(chat, "first.png", file_of(picture(20)))
    ask(chat, "One")
    encoding.shut()
    pick(chat, "second.png", file_of(picture(21)))
    send(chat, "Two")
    progress = chat.locator(".progress")
    expect(progress).to_have_text("0 of 9 tiles encoded")  # and not of the chat's 18
    encoding.allow(1)
    expect(progress).to_have_text("1 of 9 tiles encoded")
    expect(progress.get_by_role("progressbar")).to_have_js_property("position", 1 / 9)
    encoding.open()
    expect(chat.locator(".receipt")).to_have_count(2)
    expect(progress).to_have_count(0)
