import asyncio

from moot.protocol.extensions import DEDUPE
from tests.cli.command import moot
from tests.support import scripted as s


async def test_a_command_says_once_why_it_waits(tmp_path):
    refusals = [s.respond({"error": "The store is down"}, status=503, retry_after="0")] * 3

    async def serve(peer):
        if peer.verb == "GET":
            return await s.respond(s.card(agent.url, streaming=False, extensions=[DEDUPE]))(peer)
        step = refusals.pop() if refusals else s.result(s.snapshot("COMPLETED", "done"))
        return await step(peer)

    async with s.scripted(serve) as agent:
        done = await asyncio.to_thread(moot, tmp_path, "send", "-a", agent.url, "hi")
    assert (done.returncode, done.stdout.strip(), refusals) == (0, "done", [])
    assert done.stderr.count("Waiting: The store is down. Trying again for up to") == 1
