"""Every route, and every operation on every binding, as every kind of caller."""

import asyncio
import re
import time
from contextlib import aclosing
from functools import partial

import jwt
import pytest
from starlette.routing import WebSocketRoute

from moot.client.remote import Remote
from moot.client.transports.pool import open_http
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.reader import read_card
from moot.protocol.errors import A2AError, Forbidden, TaskNotFound, Unauthenticated
from moot.settings import Settings
from moot.trust.keyring import identity
from moot.trust.keys import Key
from moot.trust.tokens import MESH, Signer, sign
from tests.trust import route_table as table
from tests.trust.mesh import agent, bearer

BAD = ("expired", "unsigned", "altered", "wrong audience", "wrong algorithm", "garbage")
USERS = ("token", "api key", "oidc")
ADMITTED = {
    table.CALLER: {*USERS, "agent", "operator", "scraper"},
    table.USER: {*USERS, "operator", "scraper"},
    table.AGENT: {"agent"},
    table.MEMBER: {"agent", "operator"},
    table.OPERATOR: {"operator"},
    table.REPLICA: set(),
    table.SCRAPER: {"operator", "scraper"},
}


@pytest.fixture(scope="module")
async def api_key(office):
    return await office.moot("keys", "api-key", "clerk")


async def callers(office, api_key, audience):
    """Headers, by kind of caller. Each bad token differs from a good one in one way."""
    is_member = bool(office.hosts[audience].settings.join)
    token = partial(office.token, audience=audience if is_member else MESH)
    key, good = identity(office.state, "gateway"), token("clerk")
    claims = jwt.decode(good, options={"verify_signature": False})
    head, _, signature = good.split(".")
    forged = token("clerk", operator=True).split(".")[1]
    tokens = {
        "nobody": "",
        "expired": sign(key, {**claims, "exp": int(time.time()) - 1}),
        "unsigned": jwt.encode(claims, None, "none", {"kid": key.kid}),
        "altered": f"{head}.{forged}.{signature}",
        "wrong audience": sign(key, {**claims, "aud": "elsewhere"}),
        "wrong algorithm": jwt.encode(claims, key.jwk["x"], "HS256", {"kid": key.kid}),
        "garbage": "not.a.token",
        "token": good,
        "oidc": office.corp.token("ledger@finance.example"),
        "operator": token("operator", operator=True),
        "scraper": office.token("scraper", metrics=True),
    }
    own = Signer("front", identity(office.state, "front")).header(audience)
    others = {"api key": {"x-api-key": api_key}, "agent": {"authorization": own}}
    if is_member:
        tokens["oidc"] = await office.token_at(office.url(audience), tokens["oidc"])
        others["api key"] = bearer(await office.token_at(office.url(audience), api_key))
    return {kind: bearer(each) for kind, each in tokens.items()} | others


def rows_of(host):
    for route in host.routes:
        if isinstance(route, WebSocketRoute):  # tests/gateway/links checks who may open a link.
            continue
        path = route.path.removeprefix("/agents/{agent}") or "/"
        for verb in sorted((route.methods or {"GET", "POST", "DELETE"}) - {"HEAD"}):
            row = f"* {path}" if f"* {path}" in table.ROWS else f"{verb} {path}"
            name = "absent" if "/foreign/" in path else "front"  # A running one cannot be removed.
            yield row, verb, re.sub("{.*?}", name, route.path)


@pytest.fixture(scope="module")
async def alone(office):
    await office.lone(agent("alone"), auth=True)
    return office.hosts["alone"]


def test_every_route_has_a_row_and_every_row_a_route(office, alone):
    assert {row for host in office.hosts.values() for row, *_ in rows_of(host)} == set(table.ROWS)


@pytest.mark.parametrize("service", ["gateway", "front", "alone"])
async def test_routes(office, alone, api_key, service):
    kinds = await callers(office, api_key, service)
    if service == "alone":  # It has a keyring of its own.
        del kinds["api key"], kinds["oidc"]
    wrong = []
    async with open_http(Settings()) as http:
        for row, verb, path in rows_of(office.hosts[service]):
            access = table.ROWS[row]
            for kind, headers in kinds.items():
                if access == table.ANYONE and kind in BAD:
                    continue  # A route may refuse a bad token, or ignore it.
                if access == table.ANYONE or kind in ADMITTED[access]:
                    expected = None
                else:
                    expected = 401 if kind in ("nobody", *BAD) else 403
                if kind == "scraper" and access in (table.ANYONE, table.CALLER):
                    continue  # It may see no agent, which routes say in different ways.
                url = office.url(service) + path
                async with http.stream(verb, url, headers=headers, json={}) as response:
                    status = response.status_code
                refusal = status if status in (401, 403, 500) else None
                if refusal != expected or (status == 401) != (
                    "www-authenticate" in response.headers
                ):
                    wrong.append(f"{verb} {path} as {kind}: {status}")
    assert not wrong, "\n".join(wrong)


def request_for(operation, task):
    message = t.Message(t.new_id(), t.Role.USER, [t.Part(text="hello")], task_id=task)
    return {
        t.SendRequest: t.SendRequest(message),
        t.GetTaskRequest: t.GetTaskRequest(task),
        t.ListTasksRequest: t.ListTasksRequest(),
        t.CancelRequest: t.CancelRequest(task),
        t.SubscribeRequest: t.SubscribeRequest(task),
        t.PushConfig: t.PushConfig("https://hooks.invalid/", "hook", task),
        t.PushConfigRef: t.PushConfigRef(task, "hook"),
        t.ListPushConfigsRequest: t.ListPushConfigsRequest(task),
        t.ExtendedCardRequest: t.ExtendedCardRequest(),
    }[operation.request]


async def attempt(remote, operation, task, headers):
    try:
        if not operation.streams:
            return await remote.call(operation, request_for(operation, task), headers=headers)
        frames = remote.stream(operation, request_for(operation, task), headers=headers)
        async with aclosing(frames):
            return await anext(frames)
    except A2AError as error:
        return error


@pytest.fixture(scope="module")
async def waiting_task(office):
    owner = office.corp.token("owner@finance.example")
    return (await office.say(office.proxied("payroll"), owner, "ask")).task_id


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON", "GRPC"])
@pytest.mark.parametrize("service", ["gateway", "payroll"])
async def test_operations_on_another_callers_task(office, api_key, waiting_task, service, binding):
    url = office.proxied("payroll") if service == "gateway" else office.url(service)
    kinds = await callers(office, api_key, service)
    kinds["outsider"] = bearer(await office.token_at(url, office.token("outsider")))
    fetched = await office.http.get(f"{url}/.well-known/agent-card.json", headers=kinds["token"])
    card = read_card(fetched.content)[0]
    expected = dict.fromkeys(("nobody", *BAD), Unauthenticated)
    expected |= dict.fromkeys(("outsider", "scraper"), Forbidden)
    versions = {
        i.protocol_version for i in card.supported_interfaces if i.protocol_binding == binding
    }
    assert versions
    async with open_http(Settings()) as http:
        for version in versions:
            remote = Remote(card, http, Settings(), binding=binding, version=version)
            for operation in op.OPERATIONS:
                if (operation, version) == (op.LIST_TASKS, "0.3"):
                    continue
                tried = (attempt(remote, operation, waiting_task, h) for h in kinds.values())
                for kind, got in zip(kinds, await asyncio.gather(*tried), strict=True):
                    case = (version, operation.name, kind, got)
                    if kind in expected:
                        assert type(got) is expected[kind], case
                    elif operation is op.LIST_TASKS:
                        assert waiting_task not in [task.id for task in got.tasks], case
                    elif operation is op.EXTENDED_CARD:
                        assert not isinstance(got, Unauthenticated | Forbidden), case
                    else:
                        assert type(got) is TaskNotFound, case
            await remote.aclose()


async def test_keys_that_are_not_enrolled_or_not_the_gateways_make_no_tokens(office):
    claims = {"sub": "clerk", "aud": MESH, "scope": "a2a operator", "exp": time.time() + 60}
    front = identity(office.state, "front")
    tokens = [
        sign(Key(), {**claims, "iss": "gateway"}),
        sign(front, {**claims, "iss": "gateway"}),
        sign(front, {**claims, "iss": "front"}),
        sign(front, {**claims, "iss": "front", "aud": "unnamed"}),
        "moot_key_" + "0" * 64,
    ]
    tried = (office.status(office.url("payroll"), token) for token in tokens)
    assert await asyncio.gather(*tried) == [401] * len(tokens)
