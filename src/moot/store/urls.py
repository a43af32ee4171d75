"""Reads the URLs that name stores."""

import re
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from moot.protocol.errors import UsageError

_HOST = re.compile(r"(\[[^]]+\]|[^:]*)(:\d*)?")


class NoStore(UsageError):
    """The URL names a place that can be looked at, and there is no store in it."""


def sqlite_path(url: str) -> Path | None:
    """`sqlite:///tasks.db` is relative and `sqlite:////var/tasks.db` absolute, as is usual."""
    path = url.removeprefix("sqlite:///")
    return Path(path).expanduser() if path != url and path not in ("", ":memory:") else None


def is_postgres(url: str) -> bool:
    return url.startswith(("postgresql://", "postgres://"))


def redact(url: str) -> str:
    """Return a store's URL without its passwords, in a form that holds from any folder.

    Raises:
        UsageError: It is not a store's URL. The message quotes none of it.
    """
    if path := sqlite_path(url):
        return f"sqlite:///{path.resolve()}"
    if not is_postgres(url):
        raise UsageError("a store's URL is sqlite:///FILE or postgresql://USER@HOST/DATABASE")
    malformed = UsageError("the store's URL is malformed; percent-encode its password")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise malformed from None
    login, _, hosts = parts.netloc.rpartition("@")
    if "@" in parts.path + parts.fragment or not all(map(_HOST.fullmatch, hosts.split(","))):
        raise malformed
    user = login.partition(":")[0]
    query = urlencode([pair for pair in parse_qsl(parts.query) if "password" not in pair[0]])
    return f"postgresql://{user and f'{user}@'}{hosts}{parts.path}{query and f'?{query}'}"
