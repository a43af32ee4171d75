"""Moves files to and from Moot's services as streams."""

import asyncio
import io
import os
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import httpx
import msgspec

from moot._utils import backoff
from moot.client.transports.pool import HTTP_ERRORS, failure, pieces, read_body, refusal
from moot.protocol.codec import well_formed
from moot.protocol.errors import InvalidAgentResponse, MootError, Retryable, Unavailable, UsageError
from moot.protocol.files import FileLimits, media_type_for, plain_name
from moot.protocol.types import Part, new_id
from moot.settings import MIB

Content: TypeAlias = (
    bytes | os.PathLike[str] | BinaryIO | Iterable[bytes | str] | AsyncIterable[bytes | str]
)
Headers = Mapping[str, str]
_LONGEST_ANSWER = 64 * 1024
_WHERE = "the file's service"


def described(content: Content, name: str, media_type: str) -> Part:
    """Return an empty part with the name and the type that a file is to have."""
    if isinstance(content, str | Mapping) or not isinstance(
        content, os.PathLike | Iterable | AsyncIterable
    ):
        raise UsageError(
            "a file's content is bytes, a pathlib.Path, an open file, or chunks of bytes or text; "
            f"not a {type(content).__name__}"
        )
    name = plain_name(name or (Path(content).name if isinstance(content, os.PathLike) else ""))
    return Part(bytes=b"", filename=name, media_type=media_type_for(name, media_type))


async def chunks_of(content: Content) -> AsyncGenerator[bytes, None]:
    """Yield content piece by piece. Text is written as UTF-8."""
    if isinstance(content, bytes | bytearray | memoryview):
        content = io.BytesIO(content)
    if isinstance(content, os.PathLike):
        try:
            with Path(content).open("rb") as file:
                while chunk := await asyncio.to_thread(file.read, MIB):
                    yield chunk
        except OSError as error:
            raise unreadable(content, error) from None
    elif isinstance(content, AsyncIterable):
        async for each in content:
            yield _as_bytes(each)
    else:
        read: Any = getattr(content, "read", None)
        rest = iter(content)

        def gather() -> bytes:
            """A plain iterator may block, so it runs in a thread, many items at a time."""
            gathered = bytearray()
            for each in rest:
                gathered += _as_bytes(each)
                if len(gathered) >= MIB:
                    break
            return bytes(gathered)

        while chunk := await (asyncio.to_thread(read, MIB) if read else asyncio.to_thread(gather)):
            yield _as_bytes(chunk)


def _as_bytes(chunk: object) -> bytes:
    if isinstance(chunk, str):
        return str.encode(well_formed(chunk))
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise UsageError(f"a file's chunks are bytes or text, not a {type(chunk).__name__}")
    return bytes(chunk)


def unreadable(path: object, error: OSError) -> UsageError:
    return UsageError(f"cannot read {path}: {error.strerror}; check the path")


def size_of(content: Content) -> int | None:
    """Return the size of content, where that is known before it is read."""
    if isinstance(content, os.PathLike):
        try:
            return Path(content).stat().st_size if Path(content).is_file() else None
        except OSError as error:
            raise unreadable(content, error) from None
    return len(content) if isinstance(content, bytes | bytearray) else None


async def save(chunks: AsyncGenerator[bytes, None], path: Path) -> None:
    """Write a stream to a file, which appears only once it is whole."""
    draft = path.with_name(f".{new_id()}.part")
    try:
        async with aclosing(chunks):
            with draft.open("xb") as file:
                async for chunk in chunks:
                    await asyncio.to_thread(file.write, chunk)
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


async def limits_at(http: httpx.AsyncClient, url: str, headers: Headers) -> FileLimits | None:
    """Return the sizes that a service takes, or None if it takes no uploads."""
    try:
        async with http.stream("GET", f"{url}/files", headers=headers) as response:
            body = await read_body(response, _LONGEST_ANSWER) or b""
    except HTTP_ERRORS as error:
        raise failure(error, _WHERE) from error
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(body, type=FileLimits)
    if response.status_code in (401, 403, 429, 502, 503, 504):
        raise refusal(response, body, _WHERE)
    return None


async def upload(
    http: httpx.AsyncClient, url: str, headers: Headers, content: Content, like: Part
) -> Part:
    """Send content to a service, and return the part that links to it."""
    headers = {**headers, "content-type": like.media_type}
    if (size := size_of(content)) is not None:
        headers["content-length"] = str(size)
    failures: list[Exception] = []

    async def body() -> AsyncGenerator[bytes, None]:
        try:
            sent = 0
            async for chunk in chunks_of(content):
                if size is not None and (sent := sent + len(chunk)) > size:
                    break
                yield chunk
            if size is not None and sent != size:
                raise UsageError(f"{content!s:.200} changed while it was sent; send it again")
        except Exception as error:
            failures.append(error)  # The transport would report only a cut connection.
            raise

    query = {"name": like.filename}
    try:
        async with http.stream(
            "POST", f"{url}/files", params=query, headers=headers, content=body()
        ) as response:
            answer = await read_body(response, _LONGEST_ANSWER) or b""
    except (*HTTP_ERRORS, MootError) as error:
        raise failures[0] if failures else failure(error, _WHERE) from None
    if not response.is_success:
        raise refusal(response, answer, _WHERE)
    try:
        return msgspec.json.decode(answer, type=Part)
    except msgspec.DecodeError:
        raise InvalidAgentResponse("the answer to the upload is not a part") from None


async def open_link(
    http: httpx.AsyncClient, url: str, headers: Headers, start: int = 0
) -> httpx.Response:
    """Request a file from an offset. Close the response when you are done with it."""
    headers = {**headers, "accept-encoding": "identity"}
    if start:
        headers["range"] = f"bytes={start}-"
    try:
        response = await http.send(http.build_request("GET", url, headers=headers), stream=True)
        if response.status_code == (206 if start else 200):
            return response
        async with aclosing(response):
            raise refusal(response, await read_body(response, _LONGEST_ANSWER) or b"", _WHERE)
    except HTTP_ERRORS as error:
        raise failure(error, _WHERE) from error


async def download(
    request: Callable[[int], Awaitable[httpx.Response]], start: int, end: int, retry_for: float
) -> AsyncGenerator[bytes, None]:
    """Yield a file's bytes. After a cut, `request` is given the offset to go on from."""
    waits, progressed = backoff.delays(0.05, 1), time.monotonic()
    while True:
        try:
            try:
                async with aclosing(await request(start)) as response:
                    async for piece in pieces(response):
                        start += len(piece)
                        if start > end:
                            raise InvalidAgentResponse("the file is longer than its link says")
                        yield piece
                        progressed = time.monotonic()
            except HTTP_ERRORS as error:
                raise failure(error, _WHERE) from error
            if start < end:
                raise Unavailable("the file ended early")
            return
        except Retryable:
            if 0 < start == end:
                return
            if time.monotonic() >= progressed + retry_for:
                raise
            await asyncio.sleep(next(waits))
