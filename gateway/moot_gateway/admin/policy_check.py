"""Warns when the policy names a skill that its agent does not have."""

from moot.telemetry import log
from moot.trust.guard import Guard
from moot.trust.policy import ANY
from moot_gateway.registry.models import RegisteredAgent


async def warn_of_unknown_skills(guard: Guard, agent: RegisteredAgent) -> None:
    """Only a running agent shows that a skill in the policy is misspelt."""
    named = set(guard.keyring.policy.named_skills(agent.name))
    if agent.is_live and (unknown := named - {ANY, *agent.skill_tags}):
        log.warning("the policy names skills that %s lacks: %s", agent.name, sorted(unknown))
