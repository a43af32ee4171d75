"""Signs and checks one service's links and references."""

import hmac
import math
import secrets
import time
from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from moot.protocol.codec import dumps
from moot.protocol.errors import Forbidden, NotFound
from moot.protocol.files import REFERENCE, Link, media_type_for, naming, plain_name, token_of
from moot.protocol.types import Part
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.files.store import File
from moot.trust.callers import Proof

NO_FILE = "No such file; check the link, or read its task again for a new one"
EXPIRED = "The link has expired; read its task again for a new one, or upload the file again"
REVOKED = "The link was made for a caller who has since been revoked; read its task for a new one"


class Links:
    """The secret is in the service's store, so its replicas agree, and a copy keeps it."""

    def __init__(self, database: Database, service: str, lifetime: float) -> None:
        self._service, self._lifetime = service, lifetime
        self._secrets = Documents(database, "file-keys", bytes)
        self._secret = secrets.token_bytes(32)
        self._revoked_hash = cache(self._hash)

    async def load(self, *, create: bool = True) -> None:
        stored = await self._secrets.get(self._service)
        if stored is not None:
            self._secret = stored.value
        elif create:
            self._secret = await self._secrets.setdefault(self._service, self._secret)

    def _signature(self, *words: object) -> str:
        return hmac.digest(self._secret, dumps(words), "sha256")[:16].hex()

    def _hash(self, name: str) -> str:
        return self._signature("name", name)[:16]

    def _token(self, link: Link) -> str:
        body = link.unsigned()
        return f"{body}.{self._signature(body)}"

    def reference(self, file: File, user: str, like: Part) -> Part:
        """Return a reference. It holds only in one user's tasks, so a leaked one gives nothing."""
        named = f"{REFERENCE}{file.id}.{file.size}"
        return naming(like, f"{named}.{self._signature(named, user)}", file.size)

    def referred(self, part: Part, user: str) -> tuple[str, int] | None:
        """Return the id and the size of the file, if the part is a reference for this user."""
        named, _, signature = (part.url or "").rpartition(".")
        if not (named.startswith(REFERENCE) and _same(signature, self._signature(named, user))):
            return None
        file_id, _, size = named.removeprefix(REFERENCE).partition(".")
        return file_id, int(size)

    def link(self, file_id: str, size: int, base: str, like: Part, user: str) -> Part:
        """Return a link that ends if `user` is revoked."""
        name, now = plain_name(like.filename), time.time()
        link = Link(
            self._service,
            self._key,
            file_id,
            size,
            math.ceil(now + self._lifetime),
            name,
            media_type_for(name, like.media_type),
            issued=now,
            user=self._hash(user),
        )
        return naming(like, f"{base}/files/{self._token(link)}", size)

    def given(self, part: Part, reader: Proof, copier: str = "") -> Part:
        """Return a link of this service's so that it also ends if its reader is revoked."""
        try:
            link = self.check(token := token_of(part))
        except (NotFound, Forbidden):
            return part
        if link.reader:
            return part
        name, credential = self._hash(reader.caller.name), self._hash(reader.credential)
        given = self._token(replace(link, reader=name, credential=credential, copier=copier))
        return replace(part, url=(part.url or "").removesuffix(token) + given)

    def for_copier(self, link: Link, agent: str) -> str:
        """Return the token with which one agent copies a link's file, however long that takes."""
        return self._token(replace(link, copier=agent))

    def is_revoked(self, link: Link, revoked: Mapping[str, float]) -> bool:
        """Return whether a link's credential is revoked, or its user or reader was since."""
        return any(
            (hashed := self._revoked_hash(name)) == link.credential
            or (hashed in (link.user, link.reader) and link.issued <= when)
            for name, when in revoked.items()
        )

    def linked(self, part: Part, user: str, base: str) -> Part:
        """Return a fresh link for a user's reference, and any other part as it is."""
        found = self.referred(part, user)
        return self.link(*found, base, part, user) if found else part

    @property
    def _key(self) -> str:
        return self._signature()[:12]

    def is_own(self, link: Link) -> bool:
        return link.key == self._key

    def check(self, token: str) -> Link:
        """Return what a token says, without looking at its expiry.

        Raises:
            NotFound: It is another store's, or no token at all.
            Forbidden: It has been altered.
        """
        link, (body, _, signature) = Link.of(token), token.partition(".")
        if link is None or not self.is_own(link):
            raise NotFound(NO_FILE)
        if not _same(signature, self._signature(body)):
            raise Forbidden("The link is not valid; it has been altered or cut short")
        return link


def _same(given: str, right: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, right)
