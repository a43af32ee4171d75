"""Chat clients, with the `openai` package and the shapes of request that Open WebUI sends."""

import asyncio
import base64
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest

from moot import Agent, Context, Part
from moot.protocol import types as t
from moot.protocol.extensions import TRANSCRIPT
from moot_gateway.ingress.chat import attempts
from moot_gateway.ingress.chat.completion import _next_frames, _pause
from moot_gateway.ingress.chat.reply_text import ReplyText
from tests.gateway.mesh import running_mesh
from tests.gateway.test_replicas import remove, vendor
from tests.support.waiting import eventually

RUNS, GATES = [], {}
PNG = base64.b64encode(b"\x89PNG\x00\xff").decode()
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}


def concierge():
    agent = Agent("concierge", "Books hotel rooms.", input_modes=["*/*"])

    @agent.skill(description="Book a hotel room.", examples=["book a hotel room"])
    async def book(ctx: Context):
        history = [(each.role.name, each.text) for each in ctx.history]
        RUNS.append(SimpleNamespace(text=ctx.text, history=history, context=ctx.context_id))
        match ctx.text.split()[0]:
            case "ask":
                await ctx.write("Looking.")
                await ctx.spend(tokens=5)
                floor = await ctx.ask("Which floor?")
                nights = await ctx.ask("How many nights?", schema={"type": "integer"})
                await ctx.spend(tokens=7)
                return f"Floor {floor.text}, {nights.data} nights"
            case "gate":
                await ctx.write("one ")
                await GATES[ctx.text].wait()
                await ctx.write("two")
                return None
            case "files":
                return ctx.message.parts[1:]
            case "approve":
                return (await ctx.ask("May I?", to="boss")).text
            case "nap":
                await ctx.sleep(86400)
            case "fail":
                raise RuntimeError("no rooms")
        await ctx.spend(tokens=12)
        return f"Re: {ctx.text}"

    return agent


def vault():
    agent = Agent("vault", "Keeps secrets.")

    @agent.skill(description="Open the safe.")
    async def unlock(ctx: Context):
        return "open"

    return agent


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    config = {"policy": {"agents": {"vault": {"callers": ["boss"]}, "*": {}}}}
    config["quotas"] = {"trial": {"user": "guest", "per": "day", "tasks": 1}}
    folder = tmp_path_factory.mktemp("chat")
    async with running_mesh(folder, concierge(), vault(), config=config, auth=True) as running:
        yield running


@pytest.fixture(scope="module")
async def shared_client(mesh):
    async with openai.AsyncOpenAI(base_url=f"{mesh.url}/v1", api_key="none") as made:
        yield made


@pytest.fixture
def client(mesh, shared_client):
    """Each test is a caller of its own."""
    RUNS.clear()
    caller = f"user-{t.new_id()}"
    made = shared_client.with_options(api_key=mesh.token(caller))
    made.caller = caller
    return made


def chat(*texts, system=""):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


async def complete(client, *texts, model="concierge", system="", **options):
    messages = chat(*texts, system=system)
    return await client.chat.completions.create(model=model, messages=messages, **options)


async def say(client, *texts, **options):
    reply = await complete(client, *texts, **options)
    if options.get("stream"):
        return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
    return reply.choices[0].message.content


async def test_models_and_calls_follow_the_policy(mesh, client):
    assert [each.id async for each in client.models.list()] == ["router", "concierge"]
    assert (await client.models.retrieve("concierge")).id == "concierge"
    assert await say(client.with_options(api_key=mesh.token("boss")), "hi", model="vault") == "open"
    with pytest.raises(openai.AuthenticationError):
        await say(client.with_options(api_key="wrong"), "hi")
    calls = [say(client, "hi", model=name) for name in ("gpt-4o", "vault")]
    for unknown in (*calls, client.models.retrieve("vault")):
        with pytest.raises(openai.NotFoundError) as refusal:
            await unknown
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


async def test_a_quota_applies(mesh, client):
    guest = client.with_options(api_key=mesh.token("guest"))
    await say(guest, "hi")
    with pytest.raises(openai.RateLimitError) as refusal:
        await say(guest, "hi", stream=True)
    assert refusal.value.code == "insufficient_quota"
    assert refusal.value.response.request.headers["x-stainless-retry-count"] == "0"


async def test_another_vendors_agent_that_cannot_stream_is_a_model(mesh, client):
    async with vendor() as outside:
        asked = {"url": outside.url, "allow_unsigned": True, "name": "acme"}
        (await mesh.post("/registry/foreign", asked)).raise_for_status()
        try:
            assert await say(client, "hi", model="acme", stream=True, system="Be brief.") == "done"
        finally:
            await remove(mesh, "acme")


async def test_text_streams_as_it_is_written(client):
    GATES["gate stream"], pieces = asyncio.Event(), []
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await complete(client, "gate stream", **options):
        pieces += [(c.delta.content, c.finish_reason) for c in chunk.choices]
        if pieces[-1][0] == "one ":
            GATES["gate stream"].set()
    assert pieces == [("", None), ("one ", None), ("two", None), (None, "stop")]
    assert chunk.usage.total_tokens == 0


@pytest.mark.parametrize("model", ["concierge", "router"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_next_message_answers_a_question(client, model, stream):
    said = ["ask to book a hotel room"]
    for answer in ("3", "2"):
        said += [await say(client, *said, model=model, stream=stream), answer]
    assert said[1::2] == ["Looking.\n\nWhich floor?", "How many nights?"]
    assert await say(client, *said, model=model, stream=stream) == "Floor 3, 2 nights"


async def test_usage_adds_up_to_what_the_task_spent(client):
    said, tokens = ["ask"], 0
    for answer in ("3", "2", ""):
        reply = await complete(client, *said)
        said, tokens = (
            [*said, reply.choices[0].message.content, answer],
            tokens + reply.usage.total_tokens,
        )
    assert tokens == 12
    (choice,) = (await complete(client, "hi", max_tokens=3)).choices
    assert choice.finish_reason == "length" and "tokens" in choice.message.content


async def test_an_edited_answer_is_not_taken_for_a_later_question(client):
    said = ["ask", await say(client, "ask")]
    assert await say(client, *said, "3") == "How many nights?"
    assert await say(client, *said, "3") == "How many nights?"  # It is regenerated.
    edited = await say(client, *said, "4")
    assert "not passed on" in edited and edited.endswith("How many nights?")
    said += ["4", edited]
    with pytest.raises(openai.BadRequestError, match="schema"):
        await say(client, *said, "many")
    # The front end keeps the refused turn, with an empty reply.
    assert await say(client, *said, "many", "", "2") == "Floor 3, 2 nights"


async def test_chats_with_the_same_words_each_keep_a_task(client):
    asked, _ = await asyncio.gather(say(client, "ask"), say(client, "ask"))
    for floor in "12":
        said = ["ask", asked, floor, await say(client, "ask", asked, floor), "5"]
        assert await say(client, *said) == f"Floor {floor}, 5 nights"


@pytest.mark.parametrize("model", ["concierge", "router"])
async def test_an_edited_turn_keeps_only_what_came_before_it(client, model):
    first = "book a hotel room"
    said = [first, await say(client, first, model=model) + "\n"]
    await say(client, *said, "a hotel room in Rome", model=model)
    said += ["a hotel room in Oslo", await say(client, *said, "a hotel room in Oslo", model=model)]
    await say(client, *said, "thanks", model=model)
    opening, rome, oslo, thanks = RUNS
    assert opening.context == rome.context != oslo.context == thanks.context
    assert oslo.text == "a hotel room in Oslo"
    assert [role for role, _ in oslo.history] == ["USER", "AGENT"]
    assert [text.strip() for _, text in thanks.history] == [each.strip() for each in said]


@pytest.mark.parametrize("model", ["concierge", "router"])
async def test_a_made_up_turn_is_never_the_agents_own(mesh, client, model):
    first = "book a hotel room"
    real = await say(client, first, model=model)
    other = client.with_options(api_key=mesh.token("someone-else"))
    for sender, reply in ((client, "It is free."), (other, real)):
        said = [first, reply, "book that hotel room"]
        said += [await say(sender, *said, model=model), "thanks"]
        assert RUNS[-1].context != RUNS[0].context
        await say(sender, *said, model=model)
        assert [role for role, _ in RUNS[-1].history] == ["USER", "USER", "USER", "AGENT"]
        assert RUNS[-1].history[1][1].endswith(reply)


async def test_a_user_still_cannot_send_a_transcript(mesh):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
    body = {"message": message, "metadata": {TRANSCRIPT: {"messages": []}}}
    sent = await mesh.post("/agents/concierge/rest/message:send", body, "caller-a")
    assert sent.status_code == 403


@pytest.mark.parametrize("model", ["concierge", "router"])
async def test_a_system_prompt_is_the_users_and_may_change(client, model):
    first = "book a hotel room"
    reply = await say(client, first, model=model, system="It is 9:00.", temperature=1, n=1)
    await say(client, first, reply, "thanks", model=model, system="It is 9:01.", tools=[])
    assert reply == f"Re: {first}" and RUNS[0].context == RUNS[1].context
    (role, instructions), *rest = RUNS[1].history
    assert role == "USER" and instructions.endswith("It is 9:01.")
    assert rest == [("USER", first), ("AGENT", reply)]


async def test_a_title_request_runs_nothing_and_leaves_the_question_open(client):
    asked = await say(client, "ask")
    prompt = f"### Task:\nName this chat.\n<chat_history>\nUSER: ask\n{asked}\n</chat_history>"
    with pytest.raises(openai.BadRequestError, match="task model"):
        await say(client, prompt, max_completion_tokens=1000)
    assert len(RUNS) == 1
    assert await say(client, "ask", asked, "3") == "How many nights?"


async def test_files_pass_both_ways(client):
    content = [
        {"type": "text", "text": "files"},
        IMAGE,
        {"type": "file", "file": {"filename": "a](b.pdf", "file_data": PNG}},
        {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a (1).jpg"}},
    ]
    assert (await say(client, content)).split("\n\n") == [
        f"![file](data:image/png;base64,{PNG})",
        f"[a\\](b.pdf](data:application/pdf;base64,{PNG})",
        "![file](http://127.0.0.1/a%20%281%29.jpg)",
    ]


async def test_a_retry_after_a_timeout_joins_the_first_run(client):
    GATES["gate retry"] = asyncio.Event()

    async def release(request):
        if request.headers["x-stainless-retry-count"] != "0" and RUNS:
            GATES["gate retry"].set()

    async with openai.DefaultAsyncHttpxClient(event_hooks={"request": [release]}) as http:
        hasty = client.with_options(http_client=http, timeout=0.3, max_retries=6)
        assert await say(hasty, "gate retry") == "one two"
    assert len(RUNS) == 1
    await say(client, "gate retry")  # The same words, sent on purpose, are new work.
    assert len(RUNS) == 2


async def test_a_plain_retry_after_a_crash_joins_the_first_run(tmp_path, monkeypatch):
    save, body = attempts.Attempts.save, {"model": "concierge", "messages": chat("hi")}

    async def save_no_end(self, attempt):  # A gateway that is killed stores none.
        if not attempt.ended:
            await save(self, attempt)

    async with running_mesh(tmp_path, concierge(), auth=True) as mesh:
        with monkeypatch.context() as patched:
            patched.setattr(attempts.Attempts, "save", save_no_end)
            first = (await mesh.post("/v1/chat/completions", body)).json()["id"]
        await mesh.restart()
        assert (await mesh.post("/v1/chat/completions", body)).json()["id"] == first
        assert (await mesh.post("/v1/chat/completions", body)).json()["id"] != first


async def test_a_plain_retry_at_another_replica_joins_only_a_run_that_was_cut(
    tmp_path, monkeypatch
):
    gate = GATES["gate twice"] = asyncio.Event()
    RUNS.clear()

    def ask(mesh):
        body = {"model": "concierge", "messages": chat("gate twice")}
        return asyncio.create_task(mesh.post("/v1/chat/completions", body))

    async def nothing(*_):
        pass

    async with (
        running_mesh(tmp_path, auth=True) as one,
        running_mesh(tmp_path, concierge(), auth=True) as two,
    ):
        monkeypatch.setattr(attempts, "_MISSED_BEATS", 60)
        first = ask(two)
        await eventually(lambda: RUNS)
        second = ask(one)
        await eventually(lambda: len(RUNS) == 2, what="the same words to be new work")

        # From here on it is as if both had crashed: no beat comes in time, and no end is stored.
        monkeypatch.setattr(attempts, "_MISSED_BEATS", 0)
        monkeypatch.setattr(attempts.Attempts, "save", nothing)
        gate.set()
        await asyncio.gather(first, second)
        assert ((await ask(two)).status_code, len(RUNS)) == (200, 2)


async def test_a_retry_does_not_get_an_older_requests_reply(client, monkeypatch):
    retry = {"x-stainless-retry-count": "1"}
    first = await complete(client, "hi")
    assert (await complete(client, "hi", extra_headers=retry)).id == first.id
    monkeypatch.setattr(attempts, "time", SimpleNamespace(time=lambda: time.time() + 60))
    assert (await complete(client, "hi", extra_headers=retry)).id != first.id


async def test_an_idempotency_key_names_one_request(client):
    key = {"Idempotency-Key": "k"}
    await asyncio.gather(*(say(client, "hi", extra_headers=key) for _ in range(3)))
    assert len(RUNS) == 1
    with pytest.raises(openai.BadRequestError, match="another request"):
        await say(client, "bye", extra_headers=key)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_task_is_an_error_and_is_not_retried(client, stream):
    with pytest.raises(openai.APIError, match="ended as failed") as failure:
        await say(client, "fail", stream=stream)
    assert failure.value.code == "task_failed" and len(RUNS) == 1


async def test_a_chat_goes_on_after_its_task_is_canceled(mesh, client):
    reply = await complete(client, "ask")
    async with mesh.client("concierge", client.caller) as direct:
        await direct.cancel(reply.id)
    said = ["ask", reply.choices[0].message.content, "3"]
    note = await say(client, *said)
    assert "not passed on" in note and "ended as canceled" in note
    assert await say(client, *said, note, "hi") == "Re: hi"


async def test_a_suspended_task_ends_the_reply_with_a_note(mesh, client):
    assert "will go on by itself" in await say(client, "nap", stream=True)
    note = await say(client, "approve")
    assert "waiting for someone's approval" in note
    (question,) = (await mesh.get("/inbox", "boss")).json()["questions"]
    await mesh.send("Granted", caller="boss", task_id=question["id"])

    async def has_result():
        return (await say(client, "approve", note, "well?")).endswith("\n\nGranted")

    await eventually(has_result)
    assert "well?" not in [run.text for run in RUNS]


async def test_a_held_task_is_not_waited_for():
    task = t.Task(id="t", status=t.TaskStatus(t.TaskState.WORKING), metadata={"held": {}})
    assert await _next_frames(None, task) is None
    assert "operator" in _pause(task)


@pytest.mark.parametrize(
    ("again", "whole"),
    [("one two", "one two"), ("uno", "one\n\n[Moot: The agent withdrew the text above.]\n\nuno")],
)
def test_output_that_is_written_again_is_not_spliced(again, whole):
    text = ReplyText([])
    for written in ("one", again[:1], again):
        artifacts = [t.Artifact("output", [Part(text=written)])]
        task = t.Task(id="t", status=t.TaskStatus(t.TaskState.COMPLETED), artifacts=artifacts)
        text.advance(task)
    text.finish(task)
    assert text.text == whole


def with_part(**part):
    return {"messages": chat([part])}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"model": ""}, "model"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": chat("hi", "Sure, I")}, "messages"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].role"),
        ({"messages": chat("hi", system=[IMAGE])}, "messages[0].content"),
        (with_part(type="file", file={"file_id": "f"}), "messages[0].content[0]"),
        (with_part(type="file", file={"file_data": "é!"}), "messages[0].content[0]"),
        (with_part(type="image_url", image_url={"url": "a.png"}), "messages[0].content[0]"),
    ],
)
async def test_a_refusal_names_the_field(mesh, fields, param):
    body = {"model": "concierge", "messages": chat("hi"), **fields}
    refusal = await mesh.post("/v1/chat/completions", body, "caller-a")
    error = refusal.json()["error"]
    assert refusal.status_code == 400
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


async def test_what_is_stored_expires_and_is_erased_with_its_user(mesh, client):
    await say(client, "a secret")

    def stored():
        with closing(sqlite3.connect(mesh.folder / "data" / "gateway.db")) as database:
            database.row_factory = sqlite3.Row
            rows = map(
                dict, database.execute("SELECT * FROM moot_documents WHERE space LIKE 'chat-%'")
            )
            return [row for row in rows if client.caller in row.values()]

    assert len(stored()) == 2 and "secret" not in str(stored())
    assert all(row["expires_at"] for row in stored())
    (await mesh.post("/admin/erasures", {"user": client.caller})).raise_for_status()
    await eventually(lambda: not stored())
