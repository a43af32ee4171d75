"""Expands `${VAR}` in an entry, and keeps the values out of messages."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from moot.client.secrets import SECRET_NAME, fill
from moot.protocol.errors import UsageError

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_UNPRINTABLE = re.compile(r"(?:\x1b\[[0-9;]*[A-Za-z]|[\s\x00-\x1f\x7f-\x9f])+")
_SHORTEST_SECRET = 4  # Hiding a value such as "1" would only garble the message around it.


class Variables:
    """Fills in one entry, and remembers the values that no message may show."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.secrets: set[str] = set()

    def fill(self, text: str) -> str:
        found: set[str] = set()
        filled = fill(text, self._where, found)
        for value in found:
            self._hide(value)
        return filled

    def fill_table(self, table: Mapping[str, str]) -> dict[str, str]:
        filled = {name: self.fill(value) for name, value in table.items()}
        for name, value in filled.items():
            if SECRET_NAME.search(name):
                self._hide(value)
                self._hide(value.strip().rpartition(" ")[2])
        return filled

    def fill_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        filled = {name: value.strip() for name, value in self.fill_table(headers).items()}
        for name, value in filled.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
                raise UsageError(f"{self._where}: headers: {name!r} must be one line of ASCII")
        return filled

    def _hide(self, value: str) -> None:
        if len(value.strip()) >= _SHORTEST_SECRET:
            self.secrets.add(value.strip())


def scrub(text: str, secrets: set[str]) -> str:
    """A server's words on one line, without secrets or terminal controls."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _UNPRINTABLE.sub(" ", text).strip()


def check_url(url: str, where: str, example: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise UsageError(f"{where}: url: expected an address such as {example}")
