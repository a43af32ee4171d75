"""Gets a client's files to its agent and back."""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import httpx
from msgspec.structs import replace

from moot.client import files
from moot.client.credentials import Credentials
from moot.client.files import Content
from moot.client.retry import RetryState
from moot.protocol import types as t
from moot.protocol.codec import dumps
from moot.protocol.errors import Retryable, TimedOut, TooLarge, UnsupportedOperation, UsageError
from moot.protocol.files import FileLimits, Link, token_of
from moot.settings import Settings

T = TypeVar("T")
_ENVELOPE = 64 * 1024  # bytes that a request may have beside its parts


class Attachments:
    """A file that fits in its message goes inline, as every agent takes that. Others are uploaded.

    Every request goes to the client's own URL, whatever address a link has.
    """

    def __init__(
        self,
        http: httpx.AsyncClient,
        url: str,
        credentials: Credentials | None,
        settings: Settings,
        *,
        is_binary: bool,
    ) -> None:
        self._http, self._credentials, self._settings = http, credentials, settings
        self._is_binary = is_binary  # Its binding carries bytes as they are, and not as base64.
        self._url = url.partition("?")[0].partition("/.well-known/")[0].rstrip("/")

    async def _headers(self) -> files.Headers:
        return await self._credentials() if self._credentials else {}

    async def _limits(self) -> FileLimits | None:
        return await self._retrying(partial(files.limits_at, self._http, self._url))

    async def _retrying(self, request: Callable[[files.Headers], Awaitable[T]]) -> T:
        """A file is named by its content, so even an upload is safe to repeat."""
        retries = RetryState(self._settings)
        while True:
            try:
                return await request(await self._headers())
            except TimedOut:
                raise
            except Retryable as error:
                await retries.wait(error)

    async def upload(self, content: Content, like: t.Part) -> t.Part:
        return await self._upload(content, like, await self._limits())

    async def _upload(self, content: Content, like: t.Part, limits: FileLimits | None) -> t.Part:
        name = like.filename or "the file"
        if limits is None:
            raise UnsupportedOperation(
                f"This agent takes no uploads, so {name} must fit in a message "
                f"({self._settings.max_body} bytes as base64, MOOT_MAX_BODY)"
            )
        if (files.size_of(content) or 0) > limits.max_file:
            raise TooLarge(f"{name} is larger than the limit of {limits.max_file} bytes (max_file)")
        send = partial(files.upload, self._http, self._url, content=content, like=like)
        can_repeat = files.size_of(content) is not None  # A stream can be read only once.
        link = await (self._retrying(send) if can_repeat else send(await self._headers()))
        return replace(like, bytes=None, url=link.url, metadata={**like.metadata, **link.metadata})

    async def attached(self, content: Any) -> Any:
        """Return a message's content with its paths read, and with what is too large uploaded."""
        if isinstance(content, t.Message):
            return replace(content, parts=await self.attached(content.parts))
        is_list = isinstance(content, list | tuple) and any(
            isinstance(each, t.Part | os.PathLike) for each in content
        )
        if not (is_list or isinstance(content, t.Part | os.PathLike | bytes | bytearray)):
            return content
        parts: list[t.Part] = []
        sources: dict[int, Content] = {}  # by the index of the part
        for item in content if is_list else [content]:
            if isinstance(item, os.PathLike):
                sources[len(parts)] = item
                parts.append(files.described(item, "", ""))
            else:
                parts += t.to_parts(item)
        sources |= {index: part.bytes for index, part in enumerate(parts) if part.bytes}
        for index, source in sources.items():
            if files.size_of(source) is None:  # It is a pipe, and may yet prove to be small.
                sources[index] = await _peeked(source, self._settings.max_body)
        if sources:
            await self._fit(parts, sources)
        return parts

    async def _fit(self, parts: list[t.Part], sources: dict[int, Content]) -> None:
        sizes = {index: _encoded_size(source) for index, source in sources.items()}
        total = _ENVELOPE + sum(sizes.values())
        with suppress(TypeError, ValueError, RecursionError):  # The sender reports those.
            total += len(dumps([part for index, part in enumerate(parts) if index not in sources]))
        room = self._settings.max_body
        limits = await self._limits() if total > room else None
        room = limits.max_body if limits else room
        if self._is_binary and not (limits and limits.is_gateway):
            total -= sum(size // 4 for size in sizes.values())
            sizes = {index: size - size // 4 for index, size in sizes.items()}
        for index in sorted(sources, key=sizes.__getitem__, reverse=True):
            source, part = sources[index], parts[index]
            # Another vendor may take more than Moot's default, so it is sent what is in memory.
            if total > room and (limits or not isinstance(source, bytes)):
                parts[index] = await self._upload(source, part, limits)
                total -= sizes[index]
            elif not part.bytes:
                content = b"".join([chunk async for chunk in files.chunks_of(source)])
                parts[index] = replace(part, bytes=content)

    def fetch(self, part: t.Part) -> AsyncGenerator[bytes, None]:
        if part.bytes is not None:
            return files.chunks_of(part.bytes)
        if (link := Link.of(token := token_of(part))) is None:
            raise UsageError("the part has neither bytes nor a link to a file that Moot keeps")

        async def request(start: int) -> httpx.Response:
            url = f"{self._url}/files/{token}"
            return await files.open_link(self._http, url, await self._headers(), start)

        return files.download(request, 0, link.size, self._settings.reconnect_timeout)


def _encoded_size(source: Content) -> int:
    size = files.size_of(source)
    return 2**63 if size is None else (size + 2) // 3 * 4


async def _peeked(source: Content, most: int) -> Content:
    """Return a stream as bytes if it ends within `most`, and otherwise as a stream again."""
    chunks, head = files.chunks_of(source), bytearray()
    while len(head) <= most:
        if (chunk := await anext(chunks, None)) is None:
            return bytes(head)
        head += chunk

    async def whole() -> AsyncGenerator[bytes, None]:
        yield bytes(head)
        async for chunk in chunks:
            yield chunk

    return whole()
