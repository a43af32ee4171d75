"""A state folder knows its store, and no change of store undoes a revocation."""

import shutil
from contextlib import aclosing

import pytest

from moot.protocol.errors import UsageError
from moot.settings import Settings
from moot.store.connect import connect
from moot.store.identity import OtherStore, open_store
from moot.store.urls import NoStore
from moot_cli.access import Access
from moot_cli.doctor.command import examine
from tests.store.test_format1 import SAMPLE, restore
from tests.support.waiting import eventually
from tests.trust.mesh import Mesh


@pytest.fixture
async def mesh(tmp_path):
    async with Mesh(tmp_path) as made:
        yield made


async def start(state, store=""):
    async with open_store(Settings(state=str(state), store=store), "gateway"):
        pass


async def revoke_one(mesh):
    """Give a token that stays good, and one that has been revoked."""
    await mesh.gateway()
    tokens = mesh.token("reader"), mesh.token("leaver")
    await mesh.moot("keys", "revoke", "leaver")
    return tokens


async def statuses(mesh, tokens):
    return [await mesh.status(mesh.url(), token) for token in tokens]


async def test_another_store_is_refused_until_the_first_is_forgotten(mesh, store_url):
    tokens = await revoke_one(mesh)
    with pytest.raises(UsageError, match="stop what is running"):
        await mesh.moot("store", "forget")
    await mesh.stop("gateway")
    with pytest.raises(OtherStore, match=r"gateway\.db.*store copy --to URL.*store forget gateway"):
        await mesh.gateway(store=store_url)
    with pytest.raises(NoStore):
        await connect(store_url, read_only=True)
    findings = await examine(Access(mesh.state), Settings(state=str(mesh.state), store=store_url))
    (finding,) = [each for each in findings if (each.check, each.subject) == ("store", "gateway")]
    assert finding.level == "problem" and "moot store copy --to URL" in finding.advice

    with pytest.raises(UsageError, match="no store of gatway"):
        await mesh.moot("store", "forget", "gatway")
    await mesh.moot("store", "forget")
    await mesh.gateway(store=store_url)
    assert await statuses(mesh, [*tokens, mesh.token("leaver")]) == [200, 401, 200]
    await mesh.stop("gateway")
    with pytest.raises(OtherStore):
        await mesh.gateway()


async def test_a_revocation_outlasts_a_crash_and_the_loss_of_its_store(mesh, tmp_path):
    tokens = await revoke_one(mesh)
    await eventually((mesh.state / "stores/gateway.revoked").exists)
    # This is the folder as a crash would leave it, without its store.
    left = tmp_path / "left"
    shutil.copytree(mesh.state, left, ignore=shutil.ignore_patterns("data", "run"))
    await mesh.stop("gateway")
    with pytest.raises(OtherStore, match=r"is gone.*moot restore"):
        await mesh.gateway(state=str(left))
    await mesh.moot("store", "forget", state=left)
    await mesh.gateway(state=str(left))
    assert await statuses(mesh, tokens) == [200, 401]


async def test_a_store_is_known_by_what_it_is_and_not_by_its_url(tmp_path, postgres):
    await start(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b")
    await start(tmp_path / "b")
    await start(tmp_path / "c", postgres.replace("@", ":hunter2@"))
    assert "hunter2" not in (tmp_path / "c/stores/gateway.json").read_text()
    await start(tmp_path / "c", f"{postgres}?connect_timeout=5")
    with pytest.raises(OtherStore):
        await start(tmp_path / "b", postgres)


async def test_a_fresh_or_unwritable_folder_starts_on_any_store(tmp_path, store_url):
    await start(tmp_path / "first", store_url)
    await start(tmp_path / "fresh", store_url)
    (tmp_path / "mounted").mkdir()
    (tmp_path / "mounted/stores").touch()  # Not even root can write beneath a file.
    for _ in range(2):
        await start(tmp_path / "mounted", store_url)


async def test_a_folder_of_format_1_keeps_its_store_and_its_revocations(mesh, postgres):
    shutil.copytree(SAMPLE / "state", mesh.state)
    (mesh.state / "data").mkdir()
    known = await restore(f"sqlite:///{mesh.state}/data/gateway.db")
    with pytest.raises(OtherStore):
        await mesh.gateway(store=postgres)
    await mesh.moot("store", "forget", "--store", postgres)
    await mesh.gateway(store=postgres)
    assert await statuses(mesh, [known["token"], known["revoked"]]) == [200, 401]


async def test_a_folder_of_format_1_that_left_sqlite_adopts_its_store(tmp_path, postgres):
    await restore(postgres)
    for state in (tmp_path / "first", tmp_path / "second"):
        async with aclosing(await connect(f"sqlite:///{state}/data/gateway.db")):
            pass
        await start(state, postgres)
        with pytest.raises(OtherStore):
            await start(state)
