"""An agent's side of an auction. docs/guides/teams.md gives the extension's form on the wire.

A call for proposals and a rejection are answered at once with a bare Message. Neither opens a task
or runs a skill; only the award does.
"""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert

from moot.match.index import best_skill
from moot.protocol import types as t
from moot.protocol.codec import explain, invalid
from moot.protocol.errors import A2AError
from moot.protocol.extensions import AUCTION
from moot.runtime.failures import Failed, Rejected
from moot.runtime.skills import Handler, run_any
from moot.runtime.worker import Worker
from moot.trust.callers import Caller


class _Act(Struct):
    act: Literal["cfp", "accept-proposal", "reject-proposal"]
    fit: Annotated[float, Meta(ge=0, le=1)] | None = None


def usual_bid(fit: float, load: int = 0) -> float:
    """Ten tasks in hand halve a bid. The floor lets load decide where nothing fits."""
    return round(max(fit, 0.01) / (1 + load / 10), 6)


async def negotiate(
    worker: Worker,
    caller: Caller,
    message: t.Message,
    handler: Handler | None,
) -> t.Message | None:
    """The answer to an act of an auction, or None for a message that should open a task."""
    if AUCTION not in message.metadata:
        return None
    try:
        asked = convert(message.metadata[AUCTION], _Act)
    except ValidationError as error:
        path, problem = explain(error)
        raise invalid(f"message.metadata.{AUCTION}.{path}".rstrip("."), problem) from None
    if asked.act == "accept-proposal":
        return None
    if asked.act == "reject-proposal":
        return _say(message, "Noted.", None)
    try:
        bid = _usual(worker, caller, message, handler, asked.fit)
        if own_bid := worker.runtime.agent.bid:
            context = worker.runtime.agent.context(
                message, caller, handler.skill.id if handler else "", list, None
            )
            async with asyncio.timeout(worker.runtime.settings.deadline):
                bid = await _own(own_bid, context, bid)
    except (A2AError, Failed, Rejected) as refusal:
        return _say(message, str(refusal), {"act": "refuse"})
    return _say(message, f"I bid {bid:g}.", {"act": "propose", "bid": bid})


def _usual(
    worker: Worker, caller: Caller, message: t.Message, handler: Handler | None, fit: float | None
) -> float:
    worker.has_room(caller.owner)  # Raises if the award would be refused.
    if handler is not None:
        handler.arguments(message)
        if fit is None:
            text = message.text[: worker.runtime.settings.max_query]
            fit = best_skill([handler.skill], text).score
    return usual_bid(fit or 0, len(worker.runs) + len(worker.queue))


async def _own(function: Callable[..., Any], context: Any, usual: float) -> float:
    wanted = len(inspect.signature(function).parameters)
    bid = await run_any(function, *(context, usual)[:wanted])
    if bid is None:
        raise Rejected("It does not want this task")
    if isinstance(bid, bool) or not isinstance(bid, int | float) or not math.isfinite(bid):
        raise TypeError("an @agent.bid function must return a finite number, or None")
    return bid


def _say(asked: t.Message, text: str, act: dict[str, Any] | None) -> t.Message:
    return t.Message(
        t.new_id(),
        t.Role.AGENT,
        [t.Part(text=text)],
        asked.context_id or t.new_id(),
        metadata={AUCTION: act} if act else {},
        extensions=[AUCTION],
    )
