"""A response's head shares a write with its body, and is never lost or held back for it."""

import asyncio
from unittest.mock import Mock, call

import pytest

from moot.server.bindings.connection import _JoiningTransport

HEAD, LARGE = b"HTTP/1.1 200 OK\r\n\r\n", bytes(100_000)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda each: each.write(b"body"), [call.write(HEAD + b"body")]),
        (lambda each: each.write(HEAD), [call.write(HEAD + HEAD)]),
        (lambda each: each.write(LARGE), [call.write(HEAD), call.write(LARGE)]),
        (lambda each: each.close(), [call.write(HEAD), call.close()]),
        (lambda each: None, [call.write(HEAD)]),
    ],
)
async def test_the_head_goes_out_once_and_first(after, expected):
    socket = Mock(is_closing=lambda: False)
    transport = _JoiningTransport(socket)
    transport.write(HEAD)
    after(transport)
    await asyncio.sleep(0)
    assert socket.mock_calls == expected
