"""Adds the audit entries that agents send to the mesh's one trail."""

import time
from functools import partial

from starlette.requests import Request
from starlette.routing import Route

from moot.protocol.codec import invalid
from moot.server.admin import audit_forwarder
from moot.server.audit import BATCH, Audit
from moot.server.endpoints import agent_of, endpoint, read_json
from moot.server.pipeline import RequestPipeline
from moot.trust.authority import DAY
from moot.trust.keys import NAME


def audit_route(pipeline: RequestPipeline, audit: Audit) -> Route:
    """Return the route that agents send their batches to."""
    return Route(
        audit_forwarder.PATH, endpoint(partial(_receive, pipeline, audit)), methods=["POST"]
    )


async def _receive(pipeline: RequestPipeline, audit: Audit, request: Request) -> None:
    """Add an agent's entries to the trail. It can write only under its own name."""
    name = (await agent_of(pipeline, request)).caller.subject
    batch = await read_json(request, audit_forwarder.AuditBatch, pipeline.settings.max_body)
    if not NAME.fullmatch(batch.id) or len(batch.entries) > BATCH:
        raise invalid("entries", f"a batch has an id and at most {BATCH} entries")
    for entry in batch.entries:
        entry.service = entry.agent = name
        entry.time = min(entry.time, time.time())  # One from the future would hold up pruning.
    trail, key = audit.trail, f"{name}/{batch.id}"
    await trail.append_once(batch.entries, receipts="audit-parcels", key=key, ttl=DAY, linger=0.25)
