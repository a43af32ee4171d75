"""Gives a handler the same arguments on every run, even where a `default_factory` made one."""

from contextlib import suppress
from typing import Any

from moot.protocol.types import Message
from moot.runtime import keys
from moot.runtime.replay.values import Unrecordable, ValueCodec
from moot.runtime.skills import Handler
from moot.runtime.state import RunState

_KEY = keys.mark("", keys.Mark.INPUTS)


async def call_handler(run: RunState, handler: Handler, context: Any, message: Message) -> Any:
    arguments = handler.arguments(message)
    if handler.makes_defaults:
        arguments |= await _as_at_first(run, arguments)
    return await handler(context, arguments)


async def _as_at_first(run: RunState, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of the first run's arguments that still fit the code, or store these."""
    codec, found = ValueCodec(exact=True), {}
    stored = run.replay.noted(_KEY, dict[str, Any])
    for name, value in arguments.items():
        if stored is None:
            with suppress(Unrecordable, RecursionError):
                found[name] = codec.encode(value)
            continue
        with suppress(Exception):  # A deploy may have changed the parameter.
            if type(first := codec.decode(stored[name])) is type(value):
                found[name] = first
    if stored is not None:
        return found
    run.journal.record(_KEY, found, counted=False)
    await run.journal.sync()
    return {}
