"""Keys, invites, policy and the audit trail, as a feature of the gateway."""

import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot.protocol.codec import invalid
from moot.server.admin import audit_forwarder
from moot.server.admin.routes import administering
from moot.server.audit import BATCH
from moot.server.endpoints import agent_of, endpoint, read_json
from moot.server.pipeline import RequestPipeline
from moot.telemetry import log
from moot.trust import rules
from moot.trust.authority import DAY
from moot.trust.keys import NAME
from moot.trust.policy import ANY
from moot_gateway.admin import enrolment
from moot_gateway.registry.registry import RegisteredAgent
from moot_gateway.state import Gateway

TABLES = rules.TABLES


def check(document: Mapping[str, Any]) -> object:
    return rules.read_rules(document)


async def install(
    gateway: Gateway, pipeline: RequestPipeline, stack: AsyncExitStack
) -> list[BaseRoute]:
    keys, entries = gateway.keys, gateway.registry.entries
    keys.guard.is_opaque = lambda name: (
        (entry := entries.get(name)) is not None and entry.is_foreign
    )
    gateway.cards.keys = gateway.signer.keys
    gateway.registry.watchers.append(partial(_compare_skills, gateway))
    written = rules.read_rules(gateway.config)
    routes = await stack.enter_async_context(administering(keys, pipeline, written, gateway.http))
    return [
        *routes,
        *enrolment.routes(gateway, pipeline),
        Route(
            audit_forwarder.PATH, endpoint(partial(_receive, gateway, pipeline)), methods=["POST"]
        ),
    ]


async def _compare_skills(gateway: Gateway, entry: RegisteredAgent) -> None:
    """Only a running agent shows that a skill in the policy is misspelt."""
    named = set(gateway.keys.guard.keyring.policy.named_skills(entry.name))
    if entry.is_live and (unknown := named - {ANY, *(skill.id for skill in entry.card.skills)}):
        log.warning("the policy names skills that %s lacks: %s", entry.name, sorted(unknown))


async def _receive(gateway: Gateway, pipeline: RequestPipeline, request: Request) -> None:
    """Add an agent's entries to the trail. It can write only under its own name."""
    name = (await agent_of(pipeline, request)).caller.subject
    parcel = await read_json(request, audit_forwarder.AuditBatch, gateway.settings.max_body)
    if not NAME.fullmatch(parcel.id) or len(parcel.entries) > BATCH:
        raise invalid("entries", f"a parcel has an id and at most {BATCH} entries")
    for entry in parcel.entries:
        entry.service = entry.agent = name
        entry.time = min(entry.time, time.time())  # One from the future would hold up pruning.
    trail, key = gateway.keys.audit.trail, f"{name}/{parcel.id}"
    await trail.append_once(parcel.entries, receipts="audit-parcels", key=key, ttl=DAY, linger=0.25)
