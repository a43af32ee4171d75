"""Makes an agent of an `AgentExecutor`. Each call of `execute` is one step, called a turn."""

from typing import Any

from a2a.server.agent_execution import AgentExecutor
from a2a.types import AgentCard
from google.protobuf.json_format import MessageToDict

from moot import Agent, Context
from moot.kit import UsageError, keep_requests
from moot_agents.adapters.executor.run import ExecutorRun


def from_executor(
    executor: AgentExecutor, card: AgentCard | dict[str, Any], *, resume: bool = False
) -> Agent:
    """Make an agent that runs an a2a-sdk executor unchanged.

    Args:
        executor: The executor. It gets the messages for all of the card's skills.
        card: The agent's card, as the SDK's type or as JSON. Moot keeps its texts, and supplies
            the addresses, capabilities, security and signature.
        resume: Whether to call `execute` again for a turn that a crash cut off. If False, the task
            fails. A turn that has ended never runs again.

    Returns:
        The agent, to run with `moot serve` or to mount with `asgi()`.

    Raises:
        UsageError: The executor or the card is of another type, or the card has no name.
        BadCard: The card is not valid.
    """
    if isinstance(executor, type) or not callable(getattr(executor, "execute", None)):
        raise UsageError("from_executor takes an instance of an AgentExecutor, and then its card")
    if not isinstance(card, AgentCard | dict):
        raise UsageError(f"the card must be an AgentCard or a dict, not {type(card).__name__}")
    agent = Agent(card=_taking_any_input(card if isinstance(card, dict) else MessageToDict(card)))
    keep_requests(agent)

    async def handle(ctx: Context) -> None:
        await ExecutorRun(executor, ctx).run()

    for skill in agent.card_skill_ids or ["general"]:
        agent.skill(id=skill, resume=resume)(handle)
    return agent


def _taking_any_input(card: dict[str, Any]) -> dict[str, Any]:
    """Moot enforces a card's input modes, but the SDK leaves that to the executor."""

    def widened(holder: Any, key: str) -> Any:
        modes = holder.get(key) if isinstance(holder, dict) else None
        is_narrow = isinstance(modes, list) and modes and "*/*" not in modes
        return {**holder, key: [*holder[key], "*/*"]} if is_narrow else holder

    if isinstance(skills := card.get("skills"), list):
        card = {**card, "skills": [widened(skill, "inputModes") for skill in skills]}
    return dict(widened(card, "defaultInputModes"))
