"""Makes and reads the token that a callback's URL ends in."""

import hashlib
import re
import secrets

from moot.protocol.codec import digest

_PREFIX = "moot_callback_"
CALLBACK_TOKEN = re.compile(rf"{_PREFIX}[0-9a-f]{{72}}")


def new_callback_token(store: str) -> str:
    """Return 256 random bits, after a hint of the store that the gateway finds it by."""
    return f"{_hint(store)}{secrets.token_hex(32)}"


def is_from_store(token: str, store: str) -> bool:
    return token.startswith(_hint(store))


def callback_id(token: str) -> str:
    """Return what is stored of a token. It is random, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode()).hexdigest()


def without_callbacks(text: str) -> str:
    """Return a text with every callback's token taken out."""
    return CALLBACK_TOKEN.sub(f"{_PREFIX}…", text)


def _hint(store: str) -> str:
    return f"{_PREFIX}{digest(store)[:8]}"
