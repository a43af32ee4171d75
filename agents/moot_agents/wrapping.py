"""Makes an Agent of something that has one way in: a program, a graph, another kind of agent."""

import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from moot import Agent, Context
from moot.protocol.card_reader import read_texts
from moot.settings import read_text


def wrap(
    handler: Callable[[Context], Awaitable[Any]],
    name: str,
    description: str,
    *,
    tags: Sequence[str] = (),
    examples: Sequence[str] = (),
    card: str | os.PathLike[str] | None = None,
    resume: bool = True,
    **options: Any,
) -> Agent:
    """One skill named after the agent, or the card file's skills, all served by `handler`."""
    agent = Agent(name, description, card=card, **options)
    written = read_texts(read_text(Path(card)).encode())[0].skills if card else []
    for skill in [each.id for each in written] or [agent.name]:
        agent.skill(
            id=skill, description=agent.description, tags=tags, examples=examples, resume=resume
        )(handler)
    return agent
