import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from moot.trust.keyring import jwks
from moot.trust.keys import Key
from moot.trust.signing import publish
from tests.cli.command import moot, refusal
from tests.protocol.cards.samples import BEARER, URL, as_card, clean, older

KEY = Key()


@pytest.fixture
def site(tmp_path):
    """A server of a signed card and its key, and the server's URL."""
    known = tmp_path / ".well-known"
    known.mkdir()
    (known / "agent-card.json").write_bytes(publish(as_card(clean()), [KEY]))
    (known / "jwks.json").write_bytes(jwks([KEY.jwk]))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_check_prints_the_10_form_and_warns_on_stderr(tmp_path):
    done = moot(tmp_path, "card", "check", "-", "-o", "json", stdin=json.dumps(older(version=None)))
    assert json.loads(done.stdout)["supportedInterfaces"][0]["url"] == URL
    assert (done.returncode, done.stderr) == (0, "warning: version: missing; used 0.0.0\n")
    done = moot(tmp_path, "card", "check", "-", stdin=json.dumps(older(url=None)))
    assert "names no endpoint" in refusal(done, 4)
    assert "cannot read" in refusal(moot(tmp_path, "card", "check", "absent.json"))


def test_what_is_signed_verifies_until_it_is_changed(tmp_path):
    card = clean(securitySchemes={"b": BEARER}, securityRequirements=[{"schemes": {"b": {}}}])
    signed = moot(tmp_path, "card", "sign", "-", stdin=json.dumps(card))
    assert "got the scope a2a" in signed.stderr
    assert "verified" in moot(tmp_path, "card", "verify", "-", stdin=signed.stdout).stdout
    opened = json.dumps(json.loads(signed.stdout) | {"securityRequirements": []})
    assert "changed after" in refusal(moot(tmp_path, "card", "verify", "-", stdin=opened), 4)


def test_a_pem_key_verifies_and_unsigned_fields_are_named(tmp_path):
    pem = KEY.private.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    (tmp_path / "key.pem").write_bytes(pem)
    card = json.dumps(json.loads(publish(as_card(clean()), [KEY])) | {"url": URL})
    done = moot(tmp_path, "card", "verify", "-", "--key", "key.pem", "-o", "json", stdin=card)
    result = {"verified": True, "kid": KEY.kid, "key": "key.pem", "unsigned": ["url"]}
    assert json.loads(done.stdout) == result


def test_the_origins_own_key_counts_only_when_given(tmp_path, site):
    keys = f"{site}/.well-known/jwks.json"
    line = refusal(moot(tmp_path, "card", "verify", site), 4)
    assert "only the card's own origin offers" in line and line.endswith(keys)
    assert moot(tmp_path, "card", "verify", site, "--key", keys).returncode == 0


def test_get_shows_the_card(tmp_path, site):
    shown = moot(tmp_path, "card", "get", site).stdout
    assert shown.startswith("Café 1.2.0\n") and URL in shown
