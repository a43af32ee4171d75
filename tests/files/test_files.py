"""Files between a client and agents that run in this process."""

import asyncio
import hashlib
import io
import os
import random
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from msgspec.structs import replace
from starlette.applications import Starlette

from moot import Agent, Client, Context, Part, TaskState
from moot.protocol.errors import (
    Forbidden,
    InvalidParams,
    QuotaExceeded,
    TaskNotFound,
    TooLarge,
    UsageError,
)
from moot.protocol.files import Link, token_of
from moot.protocol.operations import SEND
from moot.protocol.types import Message, PushConfig, Role, SendConfiguration, SendRequest
from moot.server.agent_app import running_agent
from moot.settings import MIB, Settings
from moot.testing import serve
from moot.trust.tokens import issue
from moot_agents.command.agent import build
from moot_gateway.app import running_gateway
from tests.server.test_asgi import listening
from tests.support.runtime import serving
from tests.support.waiting import eventually
from tests.support.webhook import receiver

CONTENT = random.Random(1).randbytes(5 * MIB + 3)  # It spans two chunks.
SMALL = b"a few bytes"
writes = []

worker = Agent("worker", "Works on files.")
front = Agent("front", "Passes files on.")


def sha(content):
    return hashlib.sha256(content).hexdigest()


@worker.skill
async def digest(ctx: Context):
    return " ".join([sha(await ctx.files.read(each)) for each in ctx.message.files])


@worker.skill
async def upper(ctx: Context):
    async def chunks():
        writes.append(ctx.task_id)
        async for chunk in ctx.files.stream(ctx.message.files[0]):
            yield chunk.upper()

    return await ctx.files.write(chunks(), "upper.bin")


@worker.skill
async def echo(ctx: Context):
    return Part(bytes=ctx.message.parts[0].bytes, filename="echo.bin")


@worker.skill
async def point(ctx: Context):
    return Part(url=ctx.text)


@worker.skill
async def reveal(ctx: Context):
    return ctx.message.files[0].url


@worker.skill
async def confirm(ctx: Context):
    draft = await ctx.files.write(["line\n"] * 3, "draft.txt")
    answer = await ctx.ask([Part(text="Correct this"), draft])
    return await ctx.files.read(answer.files[0]) + await ctx.files.read(draft)


@worker.skill
async def approve(ctx: Context):
    answer = await ctx.ask(["Sign this", ctx.message.files[0]], to="bob")
    return await ctx.files.read(answer.files[0])


@front.skill
async def relay(ctx: Context):
    reply = await ctx.call(ctx.message.files, agent="worker", skill=ctx.text)
    await ctx.step("note", len, reply.parts)
    return reply


def held(folder):
    return sum(each.stat().st_size for each in Path(folder).rglob("moot-files/content/*/*"))


def stored(folder):
    return sum(each.stat().st_size for each in Path(folder).rglob("*.db*"))


async def fetch(url, **options):
    async with httpx.AsyncClient() as http:
        return await http.get(url, **options)


@pytest.fixture(scope="module")
async def client():
    async with serve(worker, user="alice", max_file=8 * MIB) as served:
        yield served


async def test_a_file_passes_through_two_agents_and_a_crash_and_is_stored_once(tmp_path):
    async with serve(front, worker, state=str(tmp_path), max_body=MIB) as client:
        client.crash("note")
        writes.clear()
        reply = await client.send(["upper", await client.upload(CONTENT, "a.bin")])
        (file,) = reply.files
        assert (file.filename, file.size, len(writes)) == ("upper.bin", len(CONTENT), 1)
        assert (await client.download(file, tmp_path / "out")).read_bytes() == CONTENT.upper()
        await client.send(["upper", await client.upload(io.BytesIO(CONTENT), "b.bin")])
    assert held(tmp_path) == 2 * len(CONTENT) and stored(tmp_path) < MIB


async def test_large_inline_bytes_stay_bytes_for_programs_and_are_stored_once(tmp_path):
    async with serve(front, worker, state=str(tmp_path)) as client:
        reply = await client.send(["echo", Part(bytes=CONTENT)])
        task = await client.get(reply.task_id)
        assert reply.parts[0].bytes == task.history[0].parts[1].bytes == CONTENT
        assert [each.history async for each in client.tasks()] == [task.history]
    assert held(tmp_path) == len(CONTENT) and stored(tmp_path) < MIB


async def test_inline_bytes_count_against_the_size_of_a_task():
    async with serving(worker) as served:
        reply = await served.client.send(CONTENT[:MIB], skill="echo")
        assert await served.runtime.tasks.size(reply.task_id) > 2 * MIB * 4 / 3


async def test_data_that_only_looks_like_bytes_comes_back_as_it_was(client):
    data = [{"raw": "A" * 300_001}, {"raw": "A" * 300_002 + "B="}, {"raw": "A" * 300_000}]
    reply = await client.send(Part(data=data), skill="digest")
    assert (await client.get(reply.task_id)).history[0].data == data


async def test_a_client_sends_what_fits_inline_and_uploads_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("MOOT_MAX_BODY", str(MIB))
    (small := tmp_path / "small.txt").write_bytes(SMALL)
    (large := tmp_path / "large.pdf").write_bytes(CONTENT)
    async with serve(worker, max_body=MIB) as client:
        reply = await client.send([small, large, Part(bytes=CONTENT)], skill="digest")
        assert reply.text.split() == [sha(SMALL), sha(CONTENT), sha(CONTENT)]
        first, second, _ = (await client.get(reply.task_id)).history[0].parts
        assert (first.bytes, first.media_type) == (SMALL, "text/plain")
        assert (second.filename, second.media_type) == ("large.pdf", "application/pdf")
        with pytest.raises(UsageError, match="cannot read"):
            await client.send(tmp_path / "absent")
        async with Client(client.url, binding="grpc") as binary:  # It needs no base64.
            reply = await binary.send(CONTENT[:900_000], skill="echo")
            assert reply.parts[0].bytes == CONTENT[:900_000]


async def test_a_link_works_with_a_plain_get_and_is_safe_in_a_browser(client):
    part = await client.upload(CONTENT, '../..\\x/é"\r\n.html')
    response = await fetch(part.url)
    assert part.filename == 'é".html' and response.content == CONTENT
    disposition = "attachment; filename=\"__.html\"; filename*=UTF-8''%C3%A9%22.html"
    assert response.headers["content-disposition"] == disposition
    assert response.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in response.headers["content-security-policy"]
    for asked, expected in [
        (f"{4 * MIB - 2}-{4 * MIB + 1}", CONTENT[4 * MIB - 2 : 4 * MIB + 2]),
        ("-3", CONTENT[-3:]),
        (f"{5 * MIB}-", CONTENT[5 * MIB :]),
    ]:
        response = await fetch(part.url, headers={"range": f"bytes={asked}"})
        assert (response.status_code, response.content) == (206, expected)
    assert (await fetch(part.url, headers={"range": "bytes=99999999-"})).status_code == 416
    assert (await fetch((await client.upload(b"")).url)).content == b""


async def test_a_link_expires_and_the_task_gives_a_fresh_one(tmp_path):
    async with serve(worker, link_lifetime=0.5, state=str(tmp_path)) as client:
        await client.upload(b"never used" * 100)
        reply = await client.send(await client.upload(SMALL), skill="upper")

        async def has_expired():
            return (await fetch(reply.files[0].url)).status_code == 403

        await eventually(has_expired)
        with pytest.raises(InvalidParams, match="expired"):
            await client.send(reply.files, skill="digest")
        fresh = (await client.get(reply.task_id)).artifacts[0].parts[0]
        assert (await fetch(fresh.url)).content == SMALL.upper()
        await eventually(lambda: held(tmp_path) == 2 * len(SMALL))


async def test_knowing_a_files_id_or_reference_gives_nothing(client):
    part, other = await client.upload(b"of alice"), client.as_user("mallory")
    revealed = await client.send(part, skill="reveal")
    with pytest.raises(TaskNotFound):
        await other.get(revealed.task_id)
    with pytest.raises(InvalidParams):
        await other.send(Part(url=revealed.text), skill="digest")
    assert (await other.send(revealed.text, skill="point")).files[0].url == revealed.text
    own = await other.upload(b"of mallory")
    forged = replace(Link.of(token_of(own)), file=Link.of(token_of(part)).file).unsigned()
    url = own.url.replace(token_of(own).partition(".")[0], forged)
    assert (await fetch(url)).status_code == 403
    with pytest.raises(InvalidParams, match="not valid"):
        await other.send(Part(url=url), skill="digest")


async def test_a_url_that_a_caller_names_is_never_fetched(client):
    visits = []
    server = await asyncio.start_server(lambda *both: visits.append(both), "127.0.0.1")
    async with server:
        base = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        reply = await client.send(Part(url=f"{base}/a.pdf"), skill="digest")
        assert reply.state is TaskState.FAILED and "outside URL" in reply.text
        moved = Part(url=f"{base}/files/{token_of(await client.upload(SMALL))}")
        assert (await client.send(moved, skill="digest")).text == sha(SMALL)
    assert not visits


async def test_a_repeated_message_is_the_same_with_a_fresh_link(client):
    first = await client.send(await client.upload(SMALL), skill="digest", message_id="once")
    fresh = (await client.get(first.task_id)).history[0].parts[0]
    assert (await client.send(fresh, skill="digest", message_id="once")).task_id == first.task_id


async def test_questions_and_answers_carry_files_through_a_calling_agent():
    async with serve(front, worker) as client:
        asked = await client.send(["confirm", Part(bytes=SMALL)])
        assert (await fetch(asked.files[0].url)).text == "line\n" * 3
        await asyncio.sleep(1)  # The child's next link has another expiry.
        reply = await client.send(await client.upload(SMALL), task_id=asked.task_id)
        assert reply.parts[0].bytes == SMALL + b"line\n" * 3


async def test_someone_who_is_asked_reads_the_questions_file_and_answers_with_one(client):
    opened = await client.send(await client.upload(SMALL), skill="approve", wait=False)
    await client.result(opened.task_id)
    bob = client.as_user("bob")
    question = (await bob.get(opened.task_id)).status.message
    assert (await fetch(question.files[0].url)).content == SMALL
    await bob.send(await bob.upload(b"signed"), task_id=opened.task_id)
    assert (await client.result(opened.task_id)).parts[0].bytes == b"signed"


async def upload_head(url, length):
    address = httpx.URL(url)
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(b"POST /files HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % length)
    return reader, writer


async def test_an_upload_that_is_too_large_or_cut_leaves_nothing(tmp_path):
    limits = {"max_file": 6 * MIB, "max_uploads": 7 * MIB}
    async with serve(worker, state=str(tmp_path), **limits) as client:
        reader, writer = await upload_head(client.url, 6 * MIB + 1)
        assert b" 413 " in await reader.readline()
        writer.close()
        with pytest.raises(TooLarge, match="max_file"):
            await client.upload([CONTENT, CONTENT])
        _, writer = await upload_head(client.url, 6 * MIB)
        writer.write(CONTENT)
        await eventually(lambda: held(tmp_path))
        writer.close()
        await eventually(lambda: not list(tmp_path.rglob("moot-files/*/*")))
        await client.upload(CONTENT)
        with pytest.raises(QuotaExceeded, match="max_uploads"):
            await client.upload(CONTENT)


@pytest.mark.parametrize("place", ["s3://key:secret@bucket", "gs://bucket", f"{__file__}/folder"])
async def test_a_place_that_cannot_be_used_stops_the_start(place):
    with pytest.raises(UsageError, match="files") as refusal:
        async with serve(worker, files=place):
            pass
    assert "secret" not in str(refusal.value)


async def test_a_handler_cannot_write_past_the_limit():
    agent = Agent("endless", "Writes without end.")

    @agent.skill
    async def write(ctx: Context):
        return await ctx.files.write(iter(lambda: b"x" * 1000, None))

    async with serve(agent, max_file=MIB) as client:
        reply = await client.send("go")
    assert reply.state is TaskState.FAILED and "max_file" in reply.text


async def test_a_program_gets_a_stored_file_on_its_input(tmp_path):
    async with serve(build("count", {"command": ["wc", "-c"]}, tmp_path)) as client:
        assert int((await client.send(await client.upload(CONTENT))).text) == len(CONTENT)


async def test_retention_removes_a_file_with_the_last_task_that_has_it(tmp_path, store_url):
    settings = {"store": store_url, "retention": 0.3, "link_lifetime": 0.5}
    async with serving(front, worker, replay=False, **settings) as served:
        client, database = served.client, served.runtime.database
        waiting = await client.send(["confirm", await client.upload(CONTENT)])
        await client.send(["echo", Part(bytes=CONTENT[:MIB])])

        async def count():
            return len(await database.read("list_file_objects", folder=folder)) + sum(
                1 for _ in tmp_path.glob(f"moot-files/{folder}/*")
            )

        link = Link.of(token_of((await client.get(waiting.task_id)).history[0].parts[1]))
        folder = f"content/{(await served.runtime.files.store.get(link.file)).pin.blob}"

        async def only_one_task():
            return len([each async for each in client.tasks()]) == 1

        await eventually(only_one_task)
        assert await count() == 2
        await client.cancel(waiting.task_id)

        async def all_gone():
            left = [await database.read("has_files", service=each) for each in served.workers]
            return not any(left) and not await count()

        await eventually(all_gone)
    assert not held(tmp_path)


async def test_another_user_who_quotes_a_reference_does_not_keep_its_file(store_url):
    async with serving(worker, replay=False, store=store_url) as served:
        runtime, client = served.runtime, served.client
        alice, mallory = client.as_user("alice"), client.as_user("mallory")
        revealed = await alice.send(part := await alice.upload(SMALL), skill="reveal")
        await mallory.send(revealed.text, skill="point")
        store, file_id = runtime.files.store, Link.of(token_of(part)).file
        await store.delete_uploads("alice")
        await store.sweep()
        assert await store.get(file_id)
        await runtime.database.write(("delete_user_tasks", {"agent": "worker", "user": "alice"}))
        await store.sweep()
        assert not await store.get(file_id)


async def test_a_write_that_a_crash_cuts_off_is_stored_once(tmp_path):
    agent, go_on = Agent("slow", "Writes slowly."), asyncio.Event()

    @agent.skill
    async def write(ctx: Context):
        async def chunks():
            yield CONTENT
            await go_on.wait()
            yield await ctx.step("ending", lambda: "end")

        return await ctx.files.write(chunks(), "slow.bin")

    async with serving(agent, state=str(tmp_path)) as served:
        opened = await served.client.send("go", wait=False)
        await eventually(lambda: list(tmp_path.rglob("content/*/000000")))
        served.worker.cut_off(opened.task_id)
        go_on.set()
        reply = await served.client.result(opened.task_id)
        assert (await fetch(reply.files[0].url)).content == CONTENT + b"end"
    assert held(tmp_path) == len(CONTENT) + 3


async def test_a_slow_upload_outlasts_the_idle_timeout(client, monkeypatch):
    async def slowly():
        for _ in range(4):
            yield SMALL
            await asyncio.sleep(0.3)

    monkeypatch.setenv("MOOT_IDLE_TIMEOUT", "1")
    async with Client(client.url, token=client._mesh.token("alice")) as impatient:
        assert (await impatient.upload(slowly())).size == 4 * len(SMALL)


async def test_a_webhook_gets_links():
    async with receiver() as hook, serve(worker, webhook_allow=["127.0.0.1"]) as client:
        message = Message("m", Role.USER, [Part(bytes=SMALL)], metadata={"skill": "upper"})
        request = SendRequest(message, SendConfiguration([], PushConfig(hook.url)))
        await (await client._connect()).call(SEND, request)
        await eventually(lambda: hook.has_state("TASK_STATE_COMPLETED"))
        (update,) = [each["artifactUpdate"] for each in hook.bodies if "artifactUpdate" in each]
        assert (await fetch(update["artifact"]["parts"][0]["url"])).content == SMALL.upper()


# The worker may neither call nor see the agent that passes files to it.
RULES = tomllib.loads("""
policy.agents = { front = {}, worker = { delegates = [] } }
quotas.once = { user = "thrifty", per = "day", tasks = 1 }
""")


@asynccontextmanager
async def apart(folder, document):
    """A gateway and two agents whose files share no folder."""
    common = {"state": str(folder / "state"), "port": 0, "grace": 0, "search_model": "none"}
    async with AsyncExitStack() as stack:
        settings = Settings(**common, auth=True, files=str(folder / "gateway/moot-files"))
        host = await stack.enter_async_context(running_gateway(settings, document))
        url = host.addresses.local.url
        for agent in (worker, front):
            own = Settings(**common, join=url, files=str(folder / agent.name / "moot-files"))
            running = await stack.enter_async_context(running_agent(agent, own))
            await eventually(running.ready)

        def token(user, **options):
            return issue(folder / "state", user, lifetime=600, **options)

        yield SimpleNamespace(url=url, token=token, folder=folder)


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    async with apart(tmp_path_factory.mktemp("apart"), RULES) as running:
        yield running


@pytest.mark.parametrize("options", [{}, {"binding": "grpc"}, {"version": "0.3"}])
async def test_files_cross_hosts_that_share_no_folder_and_go_with_their_user(mesh, options):
    user, content = os.urandom(4).hex(), CONTENT if not options else SMALL
    async with Client(f"{mesh.url}/agents/front", token=mesh.token(user), **options) as client:
        reply = await client.send(["upper", await client.upload(content)])
        assert reply.files[0].url.startswith(f"{mesh.url}/files/")
        assert (await fetch(reply.files[0].url)).content == content.upper()
    await eventually(lambda: held(mesh.folder / "front") == 2 * len(content))
    assert held(mesh.folder / "worker") == 2 * len(content)
    operator = {"authorization": f"Bearer {mesh.token('root', operator=True)}"}
    async with httpx.AsyncClient(headers=operator, timeout=30) as http:
        (await http.post(f"{mesh.url}/admin/erasures", json={"user": user})).raise_for_status()
    assert not held(mesh.folder)
    assert (await fetch(reply.files[0].url)).status_code == 403


async def test_an_upload_needs_a_caller_whom_the_policy_admits_and_is_audited(mesh):
    async with Client(f"{mesh.url}/agents/front", token=mesh.token("eve", only=["worker"])) as eve:
        with pytest.raises(Forbidden):
            await eve.upload(SMALL)
    operator = {"authorization": f"Bearer {mesh.token('root', operator=True)}"}

    async def is_audited():
        trail = (await fetch(f"{mesh.url}/admin/audit", headers=operator)).text
        return "POST /agents/front/files" in trail and "moot_file_" not in trail

    await eventually(is_audited)


async def test_a_chat_client_gets_a_link_to_a_stored_file(mesh):
    file = {"filename": "a.txt", "file_data": "data:text/plain;base64,cXVpZXQ="}
    content = [{"type": "text", "text": "upper"}, {"type": "file", "file": file}]
    asked = {"model": "front", "messages": [{"role": "user", "content": content}]}
    headers = {"authorization": f"Bearer {mesh.token('chatter')}"}
    async with httpx.AsyncClient(headers=headers, timeout=30) as http:
        answer = (await http.post(f"{mesh.url}/v1/chat/completions", json=asked)).json()
    said = answer["choices"][0]["message"]["content"]
    assert (await fetch(said.rpartition("(")[2].strip(")\n"))).text == "QUIET"


async def test_a_mounted_agents_links_have_its_path(tmp_path):
    app, mounted = Starlette(), worker.asgi(state=str(tmp_path))
    app.mount("/a2a", mounted)
    async with mounted.lifespan(), listening(app) as root, Client(f"{root}/a2a") as client:
        reply = await client.send(await client.upload(SMALL), skill="upper")
        assert (await fetch(reply.files[0].url)).content == SMALL.upper()


async def test_a_user_can_upload_until_their_quota_is_used_up(mesh):
    async with Client(f"{mesh.url}/agents/worker", token=mesh.token("thrifty")) as client:
        await client.send(await client.upload(SMALL), skill="digest")
        with pytest.raises(QuotaExceeded, match="once"):
            await client.upload(SMALL)
