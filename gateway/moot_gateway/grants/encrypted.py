"""Stores values encrypted, under keys that are derived from the gateway's private keys.

Those are in the state folder and never in the store, and all replicas have the same ones.
"""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Generic, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from moot.protocol.codec import dumps
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.keys import Key

T = TypeVar("T")
Keys = Callable[[], Sequence[Key]]  # It gives the key to write with first, then any others.


class _Box(msgspec.Struct):
    kid: str
    nonce: bytes
    body: bytes


class EncryptedDocuments(Generic[T]):
    """A value that no key opens, or that was moved from another place, counts as absent."""

    def __init__(self, database: Database, space: str, kind: type[T], keys: Keys) -> None:
        self._boxes, self._space, self._keys = Documents(database, space, _Box), space, keys
        self._decode = msgspec.json.Decoder(kind).decode

    async def get(self, key: str) -> T | None:
        found = await self._boxes.get(key)
        return self._open(key, found.value) if found else None

    async def put(self, key: str, value: T, ttl: float | None = None) -> None:
        await self._boxes.put(key, self._seal(key, value), ttl=ttl)

    async def swap(self, key: str, old: T | None, new: T | None, ttl: float | None = None) -> bool:
        """Store `new` if the value is still `old`, and return whether it was. None is no value."""
        found = await self._boxes.get(key)
        if (self._open(key, found.value) if found else None) != old:
            return False
        version = found.version if found else 0
        if new is None:
            return await self._boxes.delete(key, version=version)
        return bool(await self._boxes.put(key, self._seal(key, new), version=version, ttl=ttl))

    async def delete(self, key: str) -> None:
        await self._boxes.delete(key)

    async def scan(self, prefix: str = "") -> AsyncIterator[tuple[str, T | None]]:
        """Yield each key that is longer than a prefix and begins with it, with its value."""
        async for each in self._boxes.scan(prefix):
            if not each.key.startswith(prefix):
                return
            yield each.key, self._open(each.key, each.value)

    async def has_other_keys(self) -> bool:
        kid = self._keys()[0].kid
        return any([each.value.kid != kid async for each in self._boxes.scan()])

    async def encrypt_again(self) -> None:
        """Move each value to the current key. Use it only where no value expires."""
        kid = self._keys()[0].kid
        async for each in self._boxes.scan():
            if each.value.kid != kid and (value := self._open(each.key, each.value)) is not None:
                await self._boxes.put(each.key, self._seal(each.key, value), version=each.version)

    def _seal(self, key: str, value: T) -> _Box:
        own, nonce = self._keys()[0], os.urandom(12)
        return _Box(own.kid, nonce, _cipher(own).encrypt(nonce, dumps(value), self._place(key)))

    def _open(self, key: str, box: _Box) -> T | None:
        for own in self._keys():
            if own.kid == box.kid:
                with suppress(InvalidTag):
                    return self._decode(_cipher(own).decrypt(box.nonce, box.body, self._place(key)))
        return None

    def _place(self, key: str) -> bytes:
        return dumps([self._space, key])


@lru_cache(8)
def _cipher(key: Key) -> AESGCM:
    secret = key.private.private_numbers().private_value.to_bytes(32)
    return AESGCM(HKDF(SHA256(), 32, salt=None, info=b"moot grants").derive(secret))
