"""Ends TLS on port 443 and passes the bytes on. Its arguments are CERTIFICATE HOST PORT."""

import asyncio
import ssl
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
            await writer.drain()


async def main(certificate, host, port):
    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection(host, port)
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    async with await asyncio.start_server(relay, "0.0.0.0", 443, ssl=context):
        await asyncio.to_thread(sys.stdin.read)  # It ends when the test does.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
