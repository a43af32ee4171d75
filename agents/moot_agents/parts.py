"""Puts a message's parts into words, or passes them on as this task's own result."""

from collections.abc import Sequence

from msgspec.structs import replace

from moot import Context, Part
from moot.kit import adopt_links, dumps, well_formed


async def relay(ctx: Context, parts: Sequence[Part]) -> None:
    """Make `parts` the result. Two texts go into two artifacts, or they would run together."""
    groups: list[list[Part]] = []
    for part in parts:
        if not groups or (part.text is not None and groups[-1][-1].text is not None):
            groups.append([])
        groups[-1].append(part)
    for group in groups:
        await ctx.artifact(group, name="result")


class FileLinks:
    """Gives links to code that fetches a file's URL by itself, and takes links from it.

    A link expires, so one that comes back becomes a reference before anything stores it.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._references: dict[str | None, str | None] = {}  # by the link that was given for each

    def give(self, parts: Sequence[Part]) -> list[Part]:
        links = [self._ctx.files.link(part) for part in parts]
        self._references |= {link.url: part.url for link, part in zip(links, parts, strict=True)}
        return links

    async def take(self, parts: Sequence[Part]) -> list[Part]:
        """A link that was given here still counts after its expiry."""
        known = [replace(part, url=self._references.get(part.url, part.url)) for part in parts]
        return await adopt_links(self._ctx, known)


def in_words(parts: Sequence[Part]) -> str:
    """Content in words. A file that is not text is only named, and a URL is never fetched."""
    # MCP servers give structured content twice: as data, and as its JSON in text.
    texts = {"".join(part.text.split()) for part in parts if part.text}
    said = [(part, _say(part)) for part in parts]
    return "\n".join(
        text for part, text in said if part.data is None or "".join(text.split()) not in texts
    )


def _say(part: Part) -> str:
    if part.text is not None:
        return part.text
    if part.data is not None:
        return dumps(part.data).decode()
    address = part.url if part.size is None else None  # A stored file's means nothing outside.
    label = " ".join(filter(None, ("File", part.filename, part.media_type, address)))
    if part.bytes is None:
        return f"[{label}]" if part.size is None else f"[{label}, {part.size} bytes]"
    try:
        text = part.bytes.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    return f"[{label}, {len(part.bytes)} bytes]" if "\0" in text else f"[{label}]\n{text}"


class Chunks:
    """Joins an emoji whose halves come in two chunks of a model's stream."""

    def __init__(self) -> None:
        self._half = ""

    def add(self, chunk: str) -> str:
        """Return the text that is complete with this chunk."""
        text, self._half = self._half + chunk, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        return str(well_formed(text))

    def rest(self) -> str:
        """Return what is left once the stream has ended."""
        return "\ufffd" if self._half else ""
