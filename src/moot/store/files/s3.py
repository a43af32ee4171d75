"""Keeps objects in an S3-compatible bucket. Its endpoint and keys come from `AWS_*` variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from obstore.exceptions import BaseError
from obstore.store import S3Store

from moot.protocol.errors import UsageError
from moot.store.files.objects import ContentMissing, Objects, unavailable


class S3Objects(Objects):
    def __init__(self, url: str) -> None:
        self._url = url
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        try:
            self._bucket = S3Store.from_url(
                url,
                client_options={"allow_http": endpoint.startswith("http://")},
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=20)},
            )
        except (BaseError, ValueError) as error:
            raise UsageError(f"cannot use {url} for files: {_reason(error)}") from None

    async def put(self, key: str, content: bytes) -> None:
        # A multipart upload that a crash cuts off would leave parts that no listing shows.
        with self._failing():
            await self._bucket.put_async(key, content, use_multipart=False)

    async def get(self, key: str, start: int, length: int) -> bytes:
        with self._failing():
            try:
                return bytes(await self._bucket.get_range_async(key, start=start, length=length))
            except FileNotFoundError:
                raise ContentMissing from None

    async def names(self, folder: str) -> list[str]:
        with self._failing():
            found = await self._bucket.list(folder).collect_async()
        return [each["path"].rpartition("/")[2] for each in found]

    async def delete(self, folder: str, names: list[str]) -> None:
        if names:
            with self._failing():
                await self._bucket.delete_async([f"{folder}/{name}" for name in names])

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise unavailable(self._url, _reason(error)) from None


def _reason(error: Exception) -> str:
    return " ".join(str(error).partition("Debug source")[0].split())[:500]
