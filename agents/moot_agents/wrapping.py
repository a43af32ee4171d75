"""Makes an Agent of something that has one entry point, such as a program, a graph or a team."""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from moot import Agent, Context, MootError
from moot.kit import UsageError


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Say which entry a mistake is in."""
    try:
        yield
    except MootError as error:
        raise UsageError(f"{where}: {error}") from None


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
    for skill in agent.card_skill_ids or [agent.name]:
        agent.skill(
            id=skill, description=agent.description, tags=tags, examples=examples, resume=resume
        )(handler)
    return agent
