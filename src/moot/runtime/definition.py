"""An agent as the runtime sees it: frozen, once its startup hooks have added their skills."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moot.protocol.cards.model import Card
from moot.runtime.skills import Handler


@dataclass(frozen=True, kw_only=True)
class AgentDefinition:
    """Holds all that is needed to serve an agent. The cards lack their addresses and security."""

    version: str
    card: Card
    extended_card: Card
    handlers: Mapping[str, Handler]
    reply: Callable[..., Any] | None
    bid: Callable[..., Any] | None
    dedupe: bool
    keeps_requests: bool  # Its handlers read what each request said beside its message.
    input_modes: Sequence[str]
    # This is `moot.Context`. It is passed in so that the runtime imports nothing above itself.
    context: Callable[..., Any]
