from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from moot.client.remote import Remote
from moot.client.transports.pool import open_http
from moot.protocol import operations
from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.codec import convert
from moot.settings import Settings
from tests.support import scripted


@pytest.fixture
async def http():
    async with open_http(Settings()) as pool:
        yield pool


class Played(SimpleNamespace):
    """A Remote for a scripted agent. `frames` keeps what a stream gave, even if it then raised."""

    request = t.SendRequest(t.Message("m1", t.Role.USER, [t.Part(text="hi")]))

    async def send(self):
        return await self.remote.call(operations.SEND, self.request)

    async def stream(self, operation=operations.STREAM, request=None, **options):
        async for batch in self.remote.stream(operation, request or self.request, **options):
            self.frames += batch
        return self.story

    @property
    def story(self):
        return [told(frame.event) for frame in self.frames]

    @property
    def methods(self):
        return [request.method for request in self.requests]


def told(event):
    if update := event.artifact_update:
        return ("+" if update.append else "=") + update.artifact.text
    if event.message:
        return f"message {event.message.text}"
    return ("task " if event.task else "") + event.status.state.label


@pytest.fixture
async def play(http):
    """`await play(*steps)`. Options are a scripted card's, `path`, `retry`, or settings."""

    async def start(*steps, path="/rpc", url="", retry=True, credentials=None, **options):
        limits = {name: options.pop(name) for name in {*options} & {*Settings.__struct_fields__}}
        settings = Settings(**{"total_timeout": 20, **limits})
        server = await stack.enter_async_context(scripted.scripted(*steps))
        card = convert(scripted.card(url or server.url + path, **options), Card)
        remote = Remote(card, http, settings, retry=retry, credentials=credentials)
        stack.push_async_callback(remote.aclose)
        return Played(remote=remote, requests=server.requests, frames=[])

    async with AsyncExitStack() as stack:
        yield start
