import os

import pytest

from epd.errors import InvalidRequest, StartupError


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "media"
    (root / "album").mkdir(parents=True)
    (root / "album" / "my café #1.jpg").write_bytes(b"picture")
    (root / "link.jpg").symlink_to("album/my café #1.jpg")
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private" / "secret").write_bytes(b"secret")
    (root / "file-link").symlink_to(tmp_path / "media-private" / "secret")
    (root / "directory-link").symlink_to(tmp_path / "media-private")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "fifo")
    return root


@pytest.fixture
def sources(make_sources, root):
    return make_sources(allowed_local_media_path=root)


@pytest.mark.parametrize("path", ["album/my%20caf%C3%A9%20%231.jpg", "album/../link.jpg"])
@pytest.mark.parametrize("host", ["", "localhost"])
async def test_reads_beneath_the_directory(sources, root, host, path):
    assert await sources.read(f"file://{host}{root}/{path}") == b"picture"


async def test_the_directory_may_itself_be_a_link(make_sources, root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    sources = make_sources(allowed_local_media_path=tmp_path / "alias")
    assert await sources.read(f"file://{tmp_path}/alias/link.jpg") == b"picture"


async def test_files_are_refused_by_default(make_sources, root):
    with pytest.raises(InvalidRequest, match="unless the server has --allowed-local-media-path"):
        await make_sources().read(f"file://{root}/link.jpg")


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("-private/secret", "outside"),
        ("-private/missing", "outside"),
        ("/../media-private/secret", "outside"),
        ("/%2e%2e%2fmedia-private/secret", "outside"),
        ("/file-link", "outside"),
        ("/directory-link/secret", "outside"),
        ("/loop/../file-link", "outside|cannot be read"),
        ("/loop", "cannot be read"),
        ("/missing.jpg", "No such file"),
        ("/fifo", "regular file"),
        ("/album", "regular file"),
        ("", "regular file"),
        ("/link.jpg%00", "malformed"),
    ],
)
async def test_anything_else_is_refused(sources, root, suffix, message):
    with pytest.raises(InvalidRequest, match=message):
        await sources.read(f"file://{root}{suffix}")


async def test_a_link_that_appears_after_the_check_is_not_followed(sources, root, monkeypatch):
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: path)
    with pytest.raises(InvalidRequest, match="cannot be read"):
        await sources.read(f"file://{root}/directory-link/secret")


@pytest.mark.parametrize("url", ["file:link.jpg", "file://album/link.jpg"])
async def test_a_relative_path_is_refused(sources, url):
    with pytest.raises(InvalidRequest, match="absolute path"):
        await sources.read(url)


async def test_the_size_limit_applies(make_sources, root):
    sources = make_sources(allowed_local_media_path=root, max_media_bytes=6)
    with pytest.raises(InvalidRequest, match=r"6 bytes \(--max-media-bytes\)"):
        await sources.read(f"file://{root}/link.jpg")


async def test_a_missing_directory_stops_the_start(make_sources, tmp_path):
    with pytest.raises(StartupError, match="not a directory"):
        make_sources(allowed_local_media_path=tmp_path / "missing")
