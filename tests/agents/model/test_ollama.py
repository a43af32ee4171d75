"""Ollama cuts what does not fit its window and reports success, which must not go unnoticed."""

import pytest

from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import ModelAgent
from tests.agents.model.provider_server import OllamaServer
from tests.agents.model.talking import reason, result

streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture
async def ollama():
    async with OllamaServer(otherwise="Ok") as started:
        yield started


def local(ollama, **options):
    model = ollama.entry(**options)
    return serve(ModelAgent("local", model=model, instructions="Be brief.", agents=False))


@streamed_or_not
@pytest.mark.parametrize("texts", [("first " * 150, "second " * 150), ("1" * 300, "2" * 300)])
async def test_a_conversation_is_fitted_to_the_window(ollama, stream, texts):
    async with local(ollama, stream=stream) as client:
        first = await client.send(texts[0])
        ollama.loaded = None  # It was idle for too long.
        assert result(await client.send(texts[1], context_id=first.context_id)) == "Ok"
    sent = [[message["content"] for message in body["messages"]] for body in ollama.requests]
    assert sent == [["Be brief.", text] for text in texts]


@pytest.mark.parametrize("loaded", [None, "same-weights:latest"])
async def test_a_request_beyond_the_window_fails_until_that_is_larger(ollama, loaded):
    ollama.loaded = loaded
    async with local(ollama) as client:
        first = await client.send("word " * 600)
        assert "window of 512 tokens" in reason(first)
        assert first.metadata[BUDGET]["tokens"] <= 512
        assert "window of 512 tokens" in reason(await client.send("7" * 600))
        assert len(ollama.requests) == 1
        ollama.loaded, ollama.window = None, 4096
        assert result(await client.send("word " * 600)) == "Ok"


@streamed_or_not
async def test_a_cut_that_the_estimate_missed_fails(ollama, stream):
    async with local(ollama, stream=stream) as client:
        assert "dropped the start of the prompt" in reason(await client.send("?!" * 300))


async def test_a_cut_behind_a_proxy_fails(ollama):
    ollama.is_hidden = True
    async with local(ollama) as client:
        assert "read only 512" in reason(await client.send("word " * 5000))


async def test_a_model_without_tools_is_told_where_they_come_from(ollama):
    async with serve(ModelAgent("local", model=ollama.entry())) as client:
        assert "`agents = false`" in reason(await client.send("Hi"))
