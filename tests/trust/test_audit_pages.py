"""The audit trail is read in full pages, by time too, and names revoked callers."""

from contextlib import aclosing
from datetime import datetime
from time import tzset

import jwt
import pytest
from typer import BadParameter

from moot.server.admin.audit_query import AuditQuery, read_page
from moot.server.audit import AuditEntry
from moot.settings import GATEWAY
from moot.store.connect import connect
from moot.store.documents import Trail
from moot.trust.keyring import identity
from moot.trust.tokens import Signer
from tests.trust.mesh import Mesh, bearer


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    async with Mesh(tmp_path_factory.mktemp("pages")) as made:
        await made.gateway()
        yield made


async def test_a_page_is_full_or_is_the_last(store_url):
    async def pages(direction, cursor, **filters):
        found = []
        while cursor is not None:
            page = await read_page(trail, AuditQuery(**{direction: cursor}, **filters))
            found.append([int(entry.time) for entry in page.entries])
            cursor = page.next
        return found

    def entry(time):
        return AuditEntry(time, "gateway", "rare" if time in rare else "common", "ok")

    rare = 0, 998, 999, 1000, 1059, 1119
    async with aclosing(await connect(store_url)) as database:
        trail = Trail(database, "audit/gateway", list[AuditEntry])
        await trail.append([entry(time) for time in range(1000)])
        for time in range(1000, 1120):
            await trail.append([entry(time)])
        end = 2**63 - 1
        for limit in 1, 2, 3, 4, 6, 7:
            starts = range(0, len(rare), limit)
            forwards = [list(rare[at : at + limit]) for at in starts]
            backwards = [sorted(rare[::-1][at : at + limit]) for at in starts]
            assert await pages("after", 0, event="rare", limit=limit) == forwards
            assert await pages("before", end, event="rare", limit=limit) == backwards
        assert await pages("after", 0) == [list(range(1000)), list(range(1000, 1120))]
        assert await pages("before", end, since=998, until=1001) == [[998, 999, 1000]]
        assert await pages("after", end) == await pages("before", 0) == [[]]


@pytest.fixture
def far_east():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-9")
        tzset()
        yield
    tzset()


async def test_the_command_and_the_route_filter_by_time(mesh, far_east):
    await mesh.moot("keys", "revoke", "early")
    between = datetime.now().astimezone().isoformat()
    await mesh.moot("keys", "revoke", "late")

    async def revoked(*flags):
        rows = await mesh.rows("audit", "--event", "revoke", *flags)
        return [row["detail"] for row in rows if row["detail"] in ("early", "late")]

    assert await revoked("--since", "1h", "--until", between) == ["early"]
    assert await revoked("--since", between.removesuffix("+09:00")) == ["late"]
    assert await revoked("--until", "1h") == await revoked("--since", "29990101") == []
    for flags in ("--until", "soon"), ("--since", "1h", "--until", "2h"):
        with pytest.raises(BadParameter):
            await revoked(*flags)
    headers = bearer(mesh.token("operator", operator=True))
    for query in "limit=0", "limit=1001", "until=soon", "since=nan":
        got = await mesh.http.get(f"{mesh.url()}/admin/audit?{query}", headers=headers)
        assert got.status_code == 400, query


async def test_a_revoked_credential_names_its_holder_and_a_forged_one_nobody(mesh):
    await mesh.join("front")
    await mesh.stop("front")
    signed = Signer("front", identity(mesh.state, "front")).header(GATEWAY).split()[1]
    token, api_key = mesh.token("reader"), await mesh.moot("keys", "api-key", "robot")
    token_id = jwt.decode(token, options={"verify_signature": False})["jti"]
    for what in token_id, "robot", "front":
        await mesh.moot("keys", "revoke", what)
    forged = f"{signed.rpartition('.')[0]}.{token.rpartition('.')[2]}"
    for credential in token, api_key, signed, forged:
        assert await mesh.status(mesh.url(), credential) == 401
    rows = await mesh.rows("audit", "--outcome", "CREDENTIALS_REVOKED")
    assert [row["caller"] for row in rows] == ["reader", "robot", "agent:front", ""]
    assert rows[0]["credential"] == token_id
