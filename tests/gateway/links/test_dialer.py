import asyncio

import pytest

from moot.server.link.connection import LinkLost
from moot.server.link.dialer import dial
from moot.settings import Settings


async def test_tls_that_fails_behind_a_proxy_is_one_error_and_logs_nothing(monkeypatch, caplog):
    hung_up = asyncio.Event()

    async def tunnel(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await reader.read(1)
        writer.write(b"This is not TLS.")
        await reader.read()
        writer.close()
        hung_up.set()

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(LinkLost, match="SSL"):
            async with dial("https://hub.test/link", "", Settings(), None, print):
                pass
        await hung_up.wait()
    assert not [each for each in caplog.records if each.levelname == "ERROR"]
