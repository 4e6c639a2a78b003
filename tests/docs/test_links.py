"""Every relative link in the manual leads somewhere, and every page can be found."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.support.manual import PAGES, ROOT, anchors, links


def broken_links(page):
    for link in links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `a`, b\n[1](#the-a-b) [2](page.md#c)\n\n|x|\n|-|\n|![3](gone.png)|\n")
    assert list(broken_links(page)) == ["page.md#c", "gone.png"]


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}
