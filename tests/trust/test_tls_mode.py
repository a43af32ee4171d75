"""When a service serves TLS without being told to."""

import pytest

from moot.protocol.errors import UsageError
from moot.server.tls_mode import check_urls, serves_tls, uses_private_ca
from moot.settings import Settings

EXPOSED = {"host": "0.0.0.0", "auth": True}


@pytest.mark.parametrize(
    ("name", "given", "serves", "has_ca"),
    [
        ("gateway", {"auth": True}, False, False),
        ("gateway", EXPOSED, True, True),
        ("gateway", {"host": "::", "auth": True}, True, True),
        ("gateway", {**EXPOSED, "public_url": "https://hub:8710"}, True, True),
        ("gateway", {**EXPOSED, "public_url": "https://mesh.example"}, False, True),
        ("gateway", {**EXPOSED, "trusted_proxies": ("192.0.2.1",)}, False, True),
        ("gateway", {"auth": True, "public_url": "https://mesh.example"}, False, True),
        ("gateway", {**EXPOSED, "tls_cert": "own.pem"}, True, True),
        ("gateway", {**EXPOSED, "tls": False}, False, False),
        ("gateway", {"host": "0.0.0.0", "open": True}, False, False),
        ("agent", {"host": "0.0.0.0", "join": "https://hub"}, True, True),
        ("agent", {"join": "http://127.0.0.1:8710"}, False, False),
        ("agent", EXPOSED, False, False),
    ],
)
def test_the_default(tmp_path, name, given, serves, has_ca):
    settings = Settings(state=str(tmp_path), **given)
    assert (serves_tls(name, settings), uses_private_ca(name, settings)) == (serves, has_ca)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("agent", {"join": "http://hub:8710"}),
        ("agent", {"host": "0.0.0.0", "join": "https://hub", "public_url": "http://first:8711"}),
        ("gateway", {**EXPOSED, "public_url": "http://hub:8710"}),
    ],
)
def test_a_plain_url_beyond_loopback_is_refused(tmp_path, name, given):
    with pytest.raises(UsageError, match="must begin with https://"):
        check_urls(name, Settings(state=str(tmp_path), **given))
    check_urls(name, Settings(state=str(tmp_path), tls=False, **given))
