"""Checks the user's files and text, and saves the files of a result."""

import mimetypes
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from moot.client.files import unreadable
from moot.protocol.errors import UsageError
from moot.protocol.files import token_of
from moot.protocol.types import Artifact, Part


def check_readable(path: Path) -> None:
    """Report a wrong path before anything is sent. A pipe is left unopened."""
    try:
        if not path.is_fifo():
            path.open("rb").close()
    except OSError as error:
        raise unreadable(path, error) from None


def links_in(artifacts: Iterable[Artifact]) -> Iterator[tuple[str, Part]]:
    """The name and the part of each file that Moot has stored."""
    for artifact in artifacts:
        for part in filter(token_of, artifact.parts):
            yield _plain_name(part.filename or artifact.name, part.media_type), part


def files_in(artifacts: Iterable[Artifact]) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file. Within an artifact, parts of one name are its chunks."""
    for artifact in artifacts:
        chunks: dict[str, list[bytes]] = {}
        name = ""
        for part in artifact.parts:
            content = part.bytes
            if part.filename and part.text is not None:
                content = part.text.encode()
            if content is None:
                continue
            if part.filename or not name:
                name = _plain_name(part.filename or artifact.name, part.media_type)
            chunks.setdefault(name, []).append(content)
        yield from ((name, b"".join(pieces)) for name, pieces in chunks.items())


def _plain_name(given: str, media_type: str) -> str:
    """The agent chose the name, so it may not leave the folder, hide, or pass for an option."""
    name = re.sub(r"[^\w.+ -]", "_", re.split(r"[/\\]", given)[-1]).strip(". -")
    name = name.encode()[-120:].decode(errors="ignore").lstrip(". -") or "file"
    return name if "." in name else name + (mimetypes.guess_extension(media_type) or "")


def save(folder: Path, name: str, content: bytes) -> Path:
    """Write a new file, numbering the name if it is taken."""
    folder.mkdir(parents=True, exist_ok=True)
    path = first = folder / name
    for number in count(2):
        try:
            with path.open("xb") as file:
                file.write(content)
            break
        except FileExistsError:
            path = first.with_stem(f"{first.stem}-{number}")
    return path


def replace_file(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. It keeps its permissions, and a link stays a link."""
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def checked_text(text: str) -> str:
    """`text`, unless it came from bytes that were not text."""
    try:
        text.encode()
    except UnicodeError:
        raise UsageError("the message is not UTF-8 text; send it with --file") from None
    return text
