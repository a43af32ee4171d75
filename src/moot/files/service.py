"""Gives a service its own hold on each file that reaches it, and links to those that leave.

A link that arrives is checked with the service that signed it, and becomes a reference. Where the
two share their storage, no byte moves. Otherwise the content is copied in the background, so that
a task never depends on another service's uptime or retention for longer than that takes.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import Context
from functools import partial
from typing import TypeVar

from moot._utils.periodic import PeriodicTask, background, cancel_all
from moot.client.files import download
from moot.files.links import EXPIRED, NO_FILE, REVOKED, Links
from moot.files.sources import Offer, Sources, not_running
from moot.protocol.codec import invalid
from moot.protocol.errors import A2AError, Forbidden, InvalidAgentResponse, NotFound, Retryable
from moot.protocol.files import Link, has_urls, is_reference, token_of, url_parts, with_urls
from moot.protocol.types import Part
from moot.settings import Settings
from moot.store.database import Database
from moot.store.files.store import File, FileStore, Stored, Use, too_large
from moot.telemetry import log

T = TypeVar("T")
_HELD = 86_400  # seconds beyond `consent_timeout` for which a held message keeps its files
_PAUSE = 3  # seconds between tries at a copy
_LONGEST_OUTAGE = 86_400  # seconds for which one process tries a copy whose source is down


class Files:
    """One service's files.

    Attributes:
        sources: Reaches the mesh's other services. There is none outside a mesh.
        base_url: Gives where others reach this service, for links that answer no request.
        revoked: Gives when each name and each credential was revoked.
    """

    def __init__(self, database: Database, service: str, settings: Settings) -> None:
        self.store = FileStore(database, service, settings)
        self.links = Links(database, service, settings.link_lifetime)
        self.sources: Sources | None = None
        self.base_url: Callable[[], str] = str
        self.revoked: Callable[[], Mapping[str, float]] = dict
        self._settings = settings
        self._copying: dict[str, asyncio.Task[None]] = {}
        self._failing_since: dict[str, float] = {}
        self._turns = asyncio.Semaphore(4)  # Each copy holds a few chunks in memory.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Remove unused files, and finish interrupted copies, for as long as the block lasts."""
        limits = self._settings
        soonest = min(limits.retention or 240, limits.link_lifetime, limits.stall_timeout * 2)
        await self.store.check()
        await self.store.claim()
        await self.links.load()
        try:
            async with background(PeriodicTask(self._maintain, max(soonest / 4, 0.25))()):
                yield
        finally:
            await cancel_all(self._copying.values())

    async def _maintain(self) -> None:
        for file_id in await self.store.lacking():
            self._start_copy(file_id)
        await self.store.sweep()

    def linked(self, value: T, user: str) -> T:
        """Return a wire value of a user's task, with a fresh link for each reference."""
        return with_urls(value, lambda part: self.links.linked(part, user, self.base_url()))

    async def adopted(self, value: T, user: str, task_id: str = "", sender: str | None = None) -> T:
        """Return a wire value with a reference for each of this mesh's links.

        Args:
            value: A message, a task or another value that has parts.
            user: The user whose task the files are for.
            task_id: That task, if it has been stored.
            sender: For a callee's reply, its name, or "" if it is another vendor's. It is ""
                too for a transcript and a program's output. A bad link in any of these stays as it
                is, since the work behind it is done.

        Raises:
            InvalidParams: A link is altered or has expired, or a part poses as a reference.
            TooLarge: A file is over `max_file`.
            Unavailable: The service that has a file does not answer.
        """
        lifetime = self._settings.link_lifetime
        use = Use.by_task(task_id) if task_id else Use.arriving_for(user, lifetime)
        found: dict[str | None, File | None] = {}
        for part in url_parts(value):
            if is_reference(part) and sender is None:
                raise invalid("parts", "a file is sent as the link that its upload or task gave")
            if (token := token_of(part)) and part.url not in found:
                found[part.url] = await self._adopt(token, use, sender)

        def change(part: Part) -> Part:
            file = found.get(part.url)
            return self.links.reference(file, user, part) if file else part

        return with_urls(value, change)

    async def held(self, value: T, user: str) -> T:
        """Keep the files of a message that a gateway holds, and return it with links that work.

        The gateway calls this when it stores the message, and again when it sends it on.

        Raises:
            InvalidParams: A link is altered, or has expired and its file is not kept for the user.
            TooLarge: A file is over `max_file`.
            Unavailable: The service that has a file does not answer.
        """
        if not has_urls(value):
            return value
        kept = dict(await self.store.uploads(user))

        def renew(part: Part) -> Part:
            link = Link.of(token_of(part))
            if link is None or link.file not in kept:
                return part
            return self.links.link(link.file, kept[link.file], self.base_url(), part, user)

        value = with_urls(value, renew)
        use = Use(f"held for {user}", None, user, self._settings.consent_timeout + _HELD)
        for token in {token_of(part) for part in url_parts(value)}:
            await self._adopt(token, use, None)
        return value

    async def _adopt(self, token: str, use: Use, sender: str | None) -> File | None:
        if (link := Link.of(token)) is None:
            return None
        try:
            file, source = await self._described(link, token)
        except NotFound:
            if link.service == sender:
                raise not_running() from None
            return None  # It may be another mesh's, and so is a URL like any other.
        except Forbidden as error:
            if sender is not None:
                return None
            raise invalid("parts", str(error)) from None
        if file.size > self._settings.max_file:
            raise too_large(self._settings.max_file)
        if not await self.store.add(file, use, source):
            if source and self.sources is not None:
                # Otherwise an upload would go with its link, while this service may be down.
                await self.sources.describe(source, copy="begun")
                if (stored := await self.store.get(file.id)) and stored.pin:
                    await self._release(source)  # An earlier copy has ended meanwhile.
            self._start_copy(file.id)
        return file

    async def _release(self, source: str) -> None:
        if self.sources is not None:
            with suppress(A2AError):  # Then the source keeps an upload for longer than it must.
                await self.sources.describe(source, copy="ended")

    async def _described(self, link: Link, token: str) -> Offer:
        if self.links.is_own(link):
            return Offer((await self.find(token))[1].file, "")
        if self.sources is None:
            raise NotFound(NO_FILE)
        offer = await self.sources.describe(token)
        if (offer.file.id, offer.file.size) != (link.file, link.size):
            raise Forbidden("The link is not valid; its service does not have that file")
        return offer

    async def find(self, token: str, asker: str = "") -> tuple[Link, Stored]:
        """Return the file that one of this service's own links names.

        An `asker` that took the link in time still gets it, as its copy may have had to wait.

        Raises:
            NotFound: The link is not this store's.
            Forbidden: It is altered, expired or revoked, or its file has been removed.
        """
        link = self.links.check(token)
        if not asker or asker != link.copier:
            if link.expires < time.time():
                raise Forbidden(EXPIRED)
            if self.links.is_revoked(link, self.revoked()):
                raise Forbidden(REVOKED)
        if (stored := await self.store.get(link.file)) is None:
            raise Forbidden("The link's file has been removed")
        return link, stored

    def passing(self, stored: Stored, start: int = 0) -> AsyncGenerator[bytes, None]:
        """Yield a file's content at once, from its source if it has not arrived yet."""
        if stored.pin is not None or not stored.source or self.sources is None:
            return self.store.read(stored, start)
        request = partial(self.sources.request, stored.source)
        return download(request, start, stored.file.size, self._settings.reconnect_timeout)

    async def whole(self, file_id: str) -> Stored:
        """Return a file once its content is here. A source that is down is waited for.

        Raises:
            NotFound: The file has been removed, or its source lost it before it was copied.
        """
        while (stored := await self.store.get(file_id)) and stored.pin is None and stored.source:
            await asyncio.shield(self._start_copy(file_id))
        if stored is None or stored.pin is None:
            raise NotFound("The file has been removed, or was lost before it reached this agent")
        return stored

    def _start_copy(self, file_id: str) -> asyncio.Task[None]:
        if (task := self._copying.get(file_id)) is None:
            task = self._copying[file_id] = asyncio.Task(self._copy(file_id), context=Context())
            task.add_done_callback(lambda _: self._copying.pop(file_id))
        return task

    async def _copy(self, file_id: str) -> None:
        source, since = "", self._failing_since.pop(file_id, time.time())
        try:
            async with self._turns:
                stored = await self.store.get(file_id)
                if stored is None or stored.pin is not None or not (source := stored.source):
                    return
                if not await self.store.share(stored.file):
                    async with aclosing(self.passing(stored)) as content:
                        if await self.store.write(content, None, stored.file.size) != stored.file:
                            raise InvalidAgentResponse("its content is not what its link names")
        except A2AError as error:
            # A store that is down is not listed, and so looks like one that lacks the file.
            if isinstance(error, Retryable | NotFound) and time.time() < since + _LONGEST_OUTAGE:
                self._failing_since[file_id] = since
                log.warning("a file could not be copied yet: %s", error)
                await asyncio.sleep(_PAUSE)
                return
            log.error("a file could not be copied: %s", error)
            await self.store.drop_source(file_id, source)
        await self._release(source)
