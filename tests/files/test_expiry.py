"""A link expires, so nothing that lasts may depend on one."""

import asyncio
import base64
import logging
import re
import sys
import time
from types import SimpleNamespace

import httpx
import jwt
import pytest
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from a2a.types import AgentCard
from a2a.types import Part as SdkPart

from moot import Agent, Client, Context, Failed
from moot.client.remote import Remote
from moot.files import links, service
from moot.protocol import types as t
from moot.protocol.errors import Busy, InvalidParams
from moot.protocol.files import has_urls, token_of
from moot.protocol.lifecycle import ENDED
from moot.settings import GATEWAY, MIB
from moot.testing import serve
from moot.trust.keyring import identity
from moot.trust.tokens import Signer
from moot_agents import from_executor
from moot_agents.command.agent import build
from moot_gateway.ingress.chat.reply_text import ReplyText
from tests.files.test_files import CONTENT, SMALL, fetch, held, stored, worker
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually

ECHO = """
import json, sys
print(json.dumps({"parts": json.loads(sys.stdin.readline())["files"]}))
"""


@pytest.fixture
def expire(monkeypatch):
    """Calling it makes every link so far expire."""
    clock = SimpleNamespace(ahead=0, time=lambda: time.time() + clock.ahead)
    monkeypatch.setattr(links, "time", clock)
    monkeypatch.setattr(service, "time", clock)
    return lambda: setattr(clock, "ahead", clock.ahead + 7200)


class Reader(AgentExecutor):
    """Gives its file back, and an upload of its own. After a question, it reads both again."""

    def __init__(self, expire):
        self.expire, self.read = expire, []

    async def execute(self, context, event_queue):
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if known := context.current_task:
            for part in (*known.history[0].parts, *known.artifacts[0].parts):
                self.read.append((await fetch(part.url)).content)
            await task.complete()
            return
        (given,) = context.message.parts
        self.expire()
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        async with httpx.AsyncClient(headers=self.headers) as http:
            own = (await http.post(given.url.rpartition("/")[0], content=b"own")).json()
        await task.add_artifact([given, SdkPart(url=own["url"])])
        await task.requires_input()

    async def cancel(self, context, event_queue):
        raise NotImplementedError


async def test_an_executor_has_its_files_in_a_later_turn_and_so_has_its_caller(expire):
    reader = Reader(expire)
    async with serve(from_executor(reader, AgentCard(name="reader")), user="ada") as client:
        reader.headers = {"authorization": f"Bearer {client._mesh.token('ada')}"}
        asked = await client.send(await client.upload(SMALL))
        expire()
        reply = await client.send("go on", task_id=asked.task_id)
        assert reader.read == [SMALL, SMALL, b"own"]
        assert [(await fetch(each.url)).content for each in reply.files] == [SMALL, b"own"]


async def test_a_file_that_a_program_gives_back_outlasts_its_link(tmp_path, expire):
    entry = {"command": [sys.executable, "-c", ECHO], "format": "jsonl"}
    async with serve(build("echo", entry, tmp_path)) as client:
        reply = await client.send(await client.upload(SMALL))
        expire()
        (artifact,) = (await client.get(reply.task_id)).artifacts
        assert (await fetch(artifact.parts[0].url)).content == SMALL


clerk, broken = Agent("clerk", "Keeps files.", input_modes=["*/*"]), asyncio.Event()


@clerk.skill
async def keep(ctx: Context):
    if ctx.text == "draft":
        await ctx.artifact(await ctx.files.write(SMALL, "draft.txt"))
        return (await ctx.ask("Is it good?")).text
    if broken.is_set():
        raise Failed("It is broken")
    return str([len(await ctx.files.read(each)) for said in ctx.history for each in said.files])


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    async with running_mesh(tmp_path_factory.mktemp("links"), clerk, auth=True) as running:
        yield running


async def complete(mesh, *turns):
    messages = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(turns)]
    body = {"model": "clerk", "messages": [{"role": "system", "content": "Be brief."}, *messages]}
    return (await mesh.post("/v1/chat/completions", body, "caller-a")).json()


async def say(mesh, *turns):
    return (await complete(mesh, *turns))["choices"][0]["message"]["content"]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


async def test_a_chat_shows_a_file_once_and_anyone_fetches_it_quietly(mesh, expire, caplog):
    asked = await say(mesh, "draft")
    assert (await fetch(asked.partition("(")[2].partition(")")[0])).content == SMALL
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    expire()
    assert await say(mesh, "draft", asked, "yes") == "yes"


async def test_a_file_that_is_sent_again_is_not_taken_for_other_text(mesh, expire):
    text = ReplyText([])
    async with mesh.client("clerk") as client:
        task_id = (await client.send("draft")).task_id
        assert "draft.txt" in text.advance(await client.get(task_id))
        expire()
        assert text.finish(await client.get(task_id)) == "\n\nIs it good?"


async def test_a_chats_earlier_files_are_stored_once_and_reach_a_retry(mesh, expire):
    async with mesh.client("clerk") as client:
        uploaded = await client.upload(SMALL, "a.png")
        inline = f"data:image/png;base64,{base64.b64encode(CONTENT[: 2 * MIB]).decode()}"
        turns, before = [[image(inline), image(uploaded.url)]], stored(mesh.folder)
        turns += [await say(mesh, *turns), "And now?"]
        assert await say(mesh, *turns) == (sizes := str([2 * MIB, len(SMALL)]))
        assert stored(mesh.folder) - before < 2 * MIB and held(mesh.folder) < 3 * MIB

        broken.set()
        failed = (await complete(mesh, *turns))["error"]["message"].split()[2]
        broken.clear()
        expire()
        retry = (await mesh.post(f"/admin/tasks/{failed}/retry", {})).json()["task"]["id"]

        async def result():
            return (await client.get(retry)).artifacts

        assert (await eventually(result))[0].parts == [t.Part(text=sizes)]


@pytest.mark.parametrize("question", ["which agent", "which page"])
async def test_a_message_that_the_router_asks_about_keeps_its_files(tmp_path, expire, question):
    reader = Agent("reader", "Reads scans.", input_modes=["*/*"])

    @reader.skill(examples=["read this scan"])
    async def read(ctx: Context, page: int):
        return repr([await ctx.files.read(each) for each in ctx.message.files])

    config = {"router": {"unmatched": "ask"}}
    async with running_mesh(tmp_path, clerk, reader, config=config, auth=True) as mesh:
        async with mesh.client() as client:
            task = await client.get((await mesh.send("draft", "clerk")).task_id)
            (drafted,) = task.artifacts[0].parts
            files = [await client.upload(b"uploaded"), drafted]
            words = (
                ["hello", t.Part(data={"page": 1})] if "agent" in question else ["read this scan"]
            )
            asked = await client.send([*words, *files])
            assert not asked.task_id
            expire()
            answer = "reader" if "agent" in question else "1"
            reply = await client.send(answer, context_id=asked.context_id)
            assert reply.text == repr([b"uploaded", SMALL])
        with pytest.raises(InvalidParams, match="has expired"):
            await mesh.send(["hello", *files], caller="caller-b")


async def test_a_retry_is_shown_with_links(mesh):
    async with mesh.client("clerk") as client:
        reply = await client.send(await client.upload(SMALL))
    retry = (await mesh.post(f"/admin/tasks/{reply.task_id}/retry", {})).json()["task"]
    assert (await fetch(retry["history"][0]["parts"][0]["url"])).content == SMALL


async def test_only_an_agent_that_took_a_link_in_time_may_use_it_late(tmp_path, expire):
    async with running_mesh(tmp_path, clerk, worker, auth=True) as mesh:

        async def get(path, agent=""):
            signer = agent and Signer(agent, identity(tmp_path, agent))
            headers = {"authorization": signer.header(GATEWAY)} if signer else {}
            return await mesh.http.get(f"{mesh.url}/files/{path}", headers=headers)

        async with mesh.client("clerk") as client:
            task = await client.get((await client.send("draft")).task_id)
            tokens = [token_of(await client.upload(SMALL)), token_of(task.artifacts[0].parts[0])]
        taken = [(await get(f"{token}/proof", "clerk")).json()[1] for token in tokens]
        expire()
        for token, copy in zip(tokens, taken, strict=True):
            assert (await get(copy, "clerk")).content == SMALL
            for late in (
                (token, "worker"),
                (copy, "worker"),
                (copy, ""),
                (f"{copy}/proof", "worker"),
            ):
                assert "has expired" in (await get(*late)).text


async def test_a_revocation_ends_the_callers_links(tmp_path):
    async with running_mesh(tmp_path, clerk, auth=True, trust_refresh=0.4) as mesh:

        async def links_for(token):
            async with Client(f"{mesh.url}/agents/clerk", token=token) as client:
                task = await client.get((await client.send("draft")).task_id)
                return [await client.upload(SMALL), task.artifacts[0].parts[0]]

        async def statuses(parts):
            return {(await mesh.http.get(part.url)).status_code for part in parts}

        async def revoke(what, parts):
            async def have_ended():
                return await statuses(parts) == {403}

            (await mesh.post("/admin/revocations", {"what": what})).raise_for_status()
            await eventually(have_ended)

        lost = mesh.token("ann")
        first, second, bobs = [await links_for(t) for t in (lost, *map(mesh.token, ["ann", "bob"]))]
        await revoke(jwt.decode(lost, options={"verify_signature": False})["jti"], first)
        assert await statuses(second) == {200}
        await revoke("ann", second)
        with pytest.raises(InvalidParams, match="revoked"):
            await mesh.send(second, "clerk", caller="bob")
        assert await statuses([*bobs, *await links_for(mesh.token("ann"))]) == {200}


async def test_a_revocation_ends_the_links_of_an_approver_and_of_an_operator(tmp_path):
    async with running_mesh(tmp_path, worker, auth=True, trust_refresh=0.4) as mesh:
        async with mesh.client("worker", "ann") as client:
            upload = await client.upload(SMALL)
            ended = await client.send(upload, skill="digest")
            await client.send(upload, skill="approve", wait=False)
        bob, chief = mesh.headers("bob"), mesh.headers()

        async def links_in(path, headers, method="GET"):
            answer = await mesh.http.request(method, mesh.url + path, headers=headers, json={})
            return re.findall(r'http://[^"]+/files/[^"]+', answer.text)

        async def have_ended():
            return {(await fetch(each)).status_code for each in shown} == {403}

        shown = await eventually(lambda: links_in("/inbox", bob))
        for path, method in ("detail", "GET"), ("retry", "POST"):
            shown.append((await links_in(f"/admin/tasks/{ended.task_id}/{path}", chief, method))[0])
        assert {(await fetch(each)).content for each in shown} == {SMALL}
        claims = jwt.decode(chief["authorization"][7:], options={"verify_signature": False})
        for what in "bob", claims["jti"]:
            (await mesh.post("/admin/revocations", {"what": what})).raise_for_status()
        await eventually(have_ended)
        assert (await fetch(upload.url)).content == SMALL


async def test_an_upload_is_kept_for_an_agent_that_is_down_before_it_has_copied_it(
    tmp_path, monkeypatch
):
    async def cut_off(files, file_id):
        await asyncio.Future()

    def uploads():
        return len(list(tmp_path.glob("data/moot-files/content/*")))

    async with running_mesh(tmp_path, auth=True, link_lifetime=1) as mesh:
        with monkeypatch.context() as patch:
            patch.setattr(service.Files, "_copy", cut_off)
            running = await mesh.add(worker)
            async with mesh.client("worker") as client:
                sent = await client.send(await client.upload(SMALL), skill="digest", wait=False)
                await client.upload(b"unused")
            await running.aclose()
        await eventually(lambda: uploads() <= 1)
        await mesh.add(worker)
        async with mesh.client("worker") as client:

            async def result():
                task = await client.get(sent.task_id)
                return task.status.state in ENDED and task

            assert (await eventually(result)).status.state is t.TaskState.COMPLETED
        await eventually(lambda: not uploads())


async def test_a_call_that_is_sent_again_has_fresh_links(expire, monkeypatch):
    sender, reader, stream, refused = (
        Agent("sender", "Sends."),
        Agent("reader", "Reads."),
        Remote.stream,
        [],
    )

    @sender.skill
    async def give(ctx: Context):
        return await ctx.call(await ctx.files.write(CONTENT, "a.bin"), agent="reader")

    @reader.skill
    async def take(ctx: Context):
        return str(sum([len(each) async for each in ctx.files.stream(ctx.message.parts[0])]))

    def busy_for_hours(remote, operation, request, **options):
        if has_urls(request.message) and not refused:
            refused.append(expire())
            raise Busy
        return stream(remote, operation, request, **options)

    monkeypatch.setattr(Remote, "stream", busy_for_hours)
    async with serve(sender, reader) as client:
        assert (await client.send("go")).text == str(len(CONTENT))
    assert refused
