"""Every URL here is on the loopback host that the `web` fixture runs."""

import pytest

from draftline.config import load_settings
from draftline.errors import InvalidRequest
from draftline.serving.protocol.image_urls import ImageFetcher, is_listed


def fetch(url, hosts, **settings):
    overrides = {name.replace("__", "."): value for name, value in settings.items()}
    fetcher = ImageFetcher(load_settings(None, {"server.image_url_hosts": hosts} | overrides))
    return fetcher.fetch_all([url.encode()])[0]


def test_a_listed_host_is_fetched_through_redirects(web, photo):
    assert fetch(f"{web.url}/to/{web.url}/to//photo", [web.host]) == photo


@pytest.mark.parametrize("hosts", [[], ["127.0.0.1"], ["*.example.com"]])
def test_an_unlisted_host_is_never_contacted(web, hosts):
    with pytest.raises(InvalidRequest, match=r"server\.image_url_hosts does not list"):
        fetch(f"{web.url}/unlisted", hosts)
    assert "/unlisted" not in web.requested


def test_a_redirect_cannot_leave_the_list(web, tmp_path):
    with pytest.raises(InvalidRequest, match="names localhost"):
        fetch(f"{web.url}/to/{web.url.replace('127.0.0.1', 'localhost')}/elsewhere", [web.host])
    assert "/elsewhere" not in web.requested
    with pytest.raises(InvalidRequest, match=r"an http\(s\) URL"):
        fetch(f"{web.url}/to/{tmp_path.as_uri()}", [web.host])


def test_local_files_and_user_names_are_refused(web, photo, tmp_path):
    (tmp_path / "photo.png").write_bytes(photo)
    for url in ((tmp_path / "photo.png").as_uri(), str(tmp_path / "photo.png"), f"http://me@{web.host}/photo"):
        with pytest.raises(InvalidRequest, match=r"an http\(s\) URL"):
            fetch(url, [web.host])


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("loop", "image_url_redirects"),
        ("endless", "max_image_bytes"),
        ("missing", "status 404"),
        ("a b", "cannot be fetched"),
    ],
)
def test_fetches_are_bounded(web, path, reason):
    with pytest.raises(InvalidRequest, match=reason):
        fetch(f"{web.url}/{path}", [web.host], limits__max_image_bytes=100_000)


def test_a_host_that_drips_is_cut_off(web):
    with pytest.raises(InvalidRequest, match="image_url_seconds"):
        fetch(f"{web.url}/drip", [web.host], server__image_url_seconds=0.2)


@pytest.mark.parametrize(
    ("url", "entry", "allowed"),
    [
        ("https://Images.Example.com/a", "images.example.com", True),
        ("http://a.b.example.com/a", "*.example.com", True),
        ("http://badexample.com/a", "*.example.com", False),
        ("http://example.com.example.net/a", "example.com", False),
        ("http://example.com:8080/a", "example.com", False),
        ("http://example.com/a", "example.com:8080", False),
    ],
)
def test_entries_match_whole_names_and_ports(url, entry, allowed):
    assert is_listed(url, [entry]) == allowed


def test_the_server_fetches_urls_beside_files(client, web, photo):
    by_url = client.generate("Hi", images=[f"{web.url}/photo", photo], max_tokens=5)
    assert by_url.token_ids == client.generate("Hi", images=[photo, photo], max_tokens=5).token_ids
