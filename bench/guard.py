"""What authentication, policy and the audit trail add to one call: `python bench/guard.py`.

Calls go through the real pipeline to a service that does nothing. The figure is this process's
CPU time for a closed, audited service, less that for an open one with no trail.
"""

import asyncio
import statistics
import tempfile
import time
import tomllib
from contextlib import aclosing
from pathlib import Path

from moot.protocol import types as t
from moot.protocol.cards.model import Capabilities, Card
from moot.protocol.operations import CANCEL
from moot.server.audit import Audit
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.settings import Settings
from moot.store.connect import connect
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring, enrolled, identity
from moot.trust.rules import read_rules
from moot.trust.tokens import Signer, issue, unchecked

CALLS, ROUNDS, TOKENS = 5000, 7, 500
POLICY = '[policy.agents]\nfront = {}\ndesk.callers = ["other", "read*"]'


class Idle:
    card = Card("desk", "", "1", [], Capabilities(), [], [], [])

    async def cancel(self, call, request):
        return None


async def resolve(call):
    return Idle()


async def microseconds(pipeline, credentials):
    request, began = t.CancelRequest(t.new_id()), time.process_time()
    for headers in credentials:
        call = CallContext("JSONRPC", headers, peer="127.0.0.1")
        await pipeline.admit(call)
        await pipeline.invoke(call, CANCEL, request)
    if pipeline.audit:
        await pipeline.audit.flush()
    return (time.process_time() - began) / len(credentials) * 1e6


async def main(folder):
    def headers():
        return {"authorization": f"Bearer {issue(folder, 'reader', lifetime=600)}"}

    def delegated():
        """The gateway has passed a user's message to `front`, which calls for a task of its own."""
        return {"authorization": front.header("desk", user="reader", proof=proof, task=t.new_id())}

    front = Signer("front", identity(folder, "front"))
    proof = unchecked(issue(folder, "reader", audience="front", lifetime=600))[1]["proof"]
    known, settings = headers(), Settings(rate=0)
    policy = read_rules(tomllib.loads(POLICY)).policy
    guard = Guard("desk", Keyring(enrolled(folder), True, policy=policy, proof_lifetime=600))
    bare = RequestPipeline(settings, Guard("desk", Keyring()), resolve)
    async with aclosing(await connect(f"sqlite:///{folder}/store.db")) as database:
        closed = RequestPipeline(settings, guard, resolve, audit=Audit("desk", database))
        added = [
            await microseconds(closed, [known] * CALLS) - await microseconds(bare, [{}] * CALLS)
            for _ in range(ROUNDS)
        ]
        whole = await microseconds(closed, [known] * CALLS)
        first = await microseconds(closed, [headers() for _ in range(TOKENS)])
        began = time.process_time()
        tokens = [delegated() for _ in range(TOKENS)]
        signing = (time.process_time() - began) / TOKENS * 1e6
        checking = await microseconds(closed, tokens)
    print(f"added to a call:            {statistics.median(added):6.1f} µs")
    print(f"the whole of RequestPipeline:     {whole:6.1f} µs")
    print(f"with a token not yet seen:  {first:6.1f} µs")
    print(f"signing a call for a user:  {signing:6.1f} µs")
    print(f"checking it and its proof:  {checking:6.1f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        asyncio.run(main(Path(made)))
