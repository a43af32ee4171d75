"""Keeps a large message from taking the gateway's memory for as long as its task runs."""

from functools import partial

from moot.client.transports.in_flight import Transfer, current_transfer
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, JSONRPC, REST
from moot.protocol.errors import (
    TooLarge,
)
from moot.server.service import CallContext
from moot_gateway.registry.models import RegisteredAgent


def allow_dropping(
    call: CallContext, agent: RegisteredAgent, request: t.SendRequest
) -> Transfer | None:
    """Let a large message be dropped once it is sent, if its memory is needed.

    A long task then holds up no other request, at the price that the gateway cannot send the
    message again. The router, /mcp and the clients of external agents keep what they are given.
    """
    transfer = current_transfer.get()
    if transfer is None or not transfer.is_large or agent.is_external:
        return None
    if transfer.is_batch or not call.agent or call.binding not in (JSONRPC, REST, GRPC):
        return None
    transfer.drop_message = partial(_empty, request)
    return transfer


def _empty(request: t.SendRequest) -> None:
    """Free a request's content in place, since every frame up to the binding refers to it."""
    request.message.parts.clear()
    request.message.metadata.clear()
    request.metadata.clear()


def is_dropped() -> bool:
    transfer = current_transfer.get()
    return transfer is not None and transfer.is_dropped


def explain_size(error: TooLarge, agent: RegisteredAgent) -> TooLarge:
    """The gateway has just accepted the same request, so the bare refusal would puzzle."""
    return TooLarge(
        f"{error}, as {agent.name} is sent it: in JSON, with bytes in base64 and any transcript"
    )
