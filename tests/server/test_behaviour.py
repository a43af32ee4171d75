"""One suite for every binding and version, at the agent and through the gateway."""

import asyncio
from contextlib import aclosing
from datetime import UTC, datetime

import pytest

from moot import Message, Part
from moot import TaskState as S
from moot.client.credentials import bearer
from moot.client.narrowing import Narrowed
from moot.client.remote import Remote
from moot.client.transports.pool import open_http
from moot.protocol import errors
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.settings import Settings
from tests.support.subject import FORTY, SUBJECT, Job, chunks_of, output, settled, start
from tests.support.waiting import eventually
from tests.support.webhook import receiver

WAYS = [
    (route, binding, version)
    for route in ("direct", "gateway")
    for binding in ("JSONRPC", "HTTP+JSON", "GRPC")
    for version in ("1.0", "0.3")
    if (route, binding, version) != ("gateway", "GRPC", "0.3")
]


@pytest.fixture(scope="module")
async def mesh(shared_services):
    gateway = await shared_services.gateway("--auth")
    agent = await shared_services.agent(SUBJECT, join=gateway, webhook_allow="127.0.0.1")
    return {"direct": agent.client, "gateway": lambda **given: gateway.client("subject", **given)}


@pytest.fixture(params=WAYS, ids="-".join)
def way(request):
    return request.param


@pytest.fixture
def token(shared_services):
    return shared_services.token(t.new_id())


@pytest.fixture
async def client(mesh, way, token):
    async with mesh[way[0]](token=token, binding=way[1], version=way[2]) as client:
        yield client


@pytest.fixture
async def remote(client, way, token):
    async with open_http(Settings()) as http:
        card = await client.card()
        chosen = {
            "credentials": Narrowed(bearer(token), http, client.url),
            "binding": way[1],
            "version": way[2],
        }
        async with aclosing(Remote(card, http, Settings(), **chosen)) as remote:
            yield remote


def message(text="x", skill="echo", **fields):
    parts = [Part(text=text)]
    return Message(
        **{
            "message_id": t.new_id(),
            "role": t.Role.USER,
            "parts": parts,
            "metadata": {"skill": skill},
            **fields,
        }
    )


async def test_a_task_streams_its_whole_life_in_order(client):
    events = [event async for event in client.stream("go", skill="outputs")]
    seen = [e.status.state.label if e.status else e.artifact_update.artifact.name for e in events]
    assert seen == ["submitted", "working", "working", "result", "file", "result", "completed"]
    task = await client.get(events[0].task.id)
    assert task.status.message.text == "all done"
    assert [artifact.parts for artifact in task.artifacts] == [
        [Part(text="streamed")],
        [Part(bytes=b"\x00\xff", filename="raw.bin")],
        [Part(data={"n": 3})],
    ]


async def test_content_comes_back_unchanged(client, way):
    big = 2**53 - 1 if way[1] == "GRPC" else 9007199254740993
    parts = [Part(text="漢字 🙂 \u2028 \u0085 \x00 a\r\nb"), Part(data={"n": 3, "big": big})]
    reply = await client.send(parts, skill="echo")
    assert reply.parts == parts
    assert type(reply.data["n"]) is int


async def test_questions_continue_the_same_task(client):
    first = await client.send("go", skill="interview")
    assert (first.state, first.text) == (S.INPUT_REQUIRED, "Your name?")
    second = await client.send("reader", task_id=first.task_id)
    assert (second.state, second.text) == (S.AUTH_REQUIRED, "Sign in")
    events = [event async for event in client.stream("1234", task_id=first.task_id)]
    assert chunks_of(events) == "reader/1234"
    task = await client.get(first.task_id)
    assert (task.status.state, task.context_id) == (S.COMPLETED, first.context_id)
    assert [m.text for m in task.history] == ["go", "Your name?", "reader", "Sign in", "1234"]
    assert output(task) == "helloreader/1234"


async def test_bad_endings_give_a_reason_and_never_an_exception(client):
    failed, rejected, raised = [
        await client.send(how, skill="end_badly") for how in ("fail", "reject", "raise")
    ]
    assert (failed.state, failed.text) == (S.FAILED, "secret or reason")
    assert (rejected.state, rejected.text) == (S.REJECTED, "secret or reason")
    assert raised.state is S.FAILED
    assert "log id" in raised.text and "secret" not in raised.text


async def test_an_exit_in_a_branch_fails_its_task_and_spares_the_process(mesh, token):
    async with mesh["direct"](token=token) as client:
        reply = await client.send("go", skill="exits")
    assert reply.state is S.FAILED and "log id" in reply.text


async def test_cancel_stops_the_work_and_ends_every_stream(client, tmp_path):
    job = Job(tmp_path)
    task_id = await start(client, job, "halves", until="19,")
    with pytest.raises(errors.UnsupportedOperation, match="not waiting"):
        await client.send("more", task_id=task_id)
    watching = client.subscribe(task_id)
    assert (await anext(watching)).task.status.state is S.WORKING
    assert (await client.cancel(task_id)).status.state is S.CANCELED
    assert [event.status.state async for event in watching] == [S.CANCELED]
    await eventually(lambda: job.marks == ["began", "stopped"])
    with pytest.raises(errors.TaskNotCancelable):
        await client.cancel(task_id)


async def test_a_subscriber_gets_the_task_and_then_each_event_once(client, tmp_path):
    job = Job(tmp_path)
    watching = client.subscribe(await start(client, job, "halves", until="19,"))
    snapshot = (await anext(watching)).task
    job.open()
    assert output(snapshot) + chunks_of([event async for event in watching]) == FORTY


@pytest.mark.parametrize("ended", [False, True])
async def test_a_dropped_stream_resumes_from_its_position(client, remote, tmp_path, ended):
    job, seen = Job(tmp_path), []
    async with aclosing(
        remote.stream(op.STREAM, t.SendRequest(message(job.text, "halves")))
    ) as stream:
        while len(seen) < 7:
            seen += await anext(stream)
    seen = seen[:7]
    task_id = seen[0].event.task.id
    job.open()
    if ended:
        await settled(client, task_id)
    headers = {"last-event-id": seen[-1].position}
    stream = remote.stream(op.SUBSCRIBE, t.SubscribeRequest(task_id), headers=headers)
    snapshot, *rest = [event async for frames in stream for _, event in frames]
    assert output(snapshot.task) == chunks_of(event for _, event in seen) == "0,1,2,3,4,"
    assert output(snapshot.task) + chunks_of(rest) == FORTY
    assert rest[-1].status.state is S.COMPLETED


async def test_one_message_makes_one_run(client, tmp_path):
    job, same = Job(tmp_path), {"skill": "halves", "message_id": t.new_id()}
    job.open()
    replies = await asyncio.gather(*(client.send(job.text, **same) for _ in range(5)))
    replies.append(await client.send(job.text, **same))
    assert len({reply.task_id for reply in replies}) == 1
    assert {reply.text for reply in replies} == {FORTY}
    assert job.marks == ["began"]
    with pytest.raises(errors.InvalidParams, match="messageId"):
        await client.send("something else", **same)


async def test_a_repeated_answer_is_not_taken_for_the_next(client):
    task_id = (await client.send("go", skill="interview")).task_id
    same = {"task_id": task_id, "message_id": t.new_id()}
    replies = await asyncio.gather(*(client.send("reader", **same) for _ in range(3)))
    replies.append(await client.send("reader", **same))
    assert {reply.state for reply in replies} == {S.AUTH_REQUIRED}


async def test_a_context_has_a_history_for_its_own_caller_only(client, mesh, way, shared_services):
    first = await client.send("earlier", skill="echo")
    again = await client.send("now", skill="recall", context_id=first.context_id)
    assert again.data["history"] == ["earlier", "earlier"]
    async with mesh[way[0]](token=shared_services.token("other"), binding=way[1]) as other:
        theirs = await other.send("now", skill="recall", context_id=first.context_id)
        assert theirs.data == {"history": [], "caller": "other"}
        for attempt in (other.get, other.cancel, lambda id: other.send("x", task_id=id)):
            with pytest.raises(errors.TaskNotFound):
                await attempt(first.task_id)


async def test_tasks_are_listed_newest_first_with_filters(client, remote, way):
    if way[2] == "0.3":
        pytest.skip("0.3 has no ListTasks")
    old = await client.send("1", skill="echo")
    since = datetime.now(UTC)
    new = [
        await client.send("2", skill=s, context_id=old.context_id) for s in ("echo", "interview")
    ]
    apart = await client.send("3", skill="echo")
    newest_first = [reply.task_id for reply in (apart, *reversed(new), old)]

    async def listed(**filters):
        page = await remote.call(op.LIST_TASKS, t.ListTasksRequest(**filters))
        return [task.id for task in page.tasks], page

    ids, page = await listed(page_size=3, history_length=0)
    assert (ids, page.total_size) == (newest_first[:3], 4)
    assert not any(task.artifacts or task.history for task in page.tasks)
    ids, page = await listed(page_size=3, page_token=page.next_page_token, include_artifacts=True)
    assert (ids, page.next_page_token, output(page.tasks[0])) == (newest_first[3:], "", "1")
    for filters, expected in [
        ({"context_id": old.context_id}, newest_first[1:]),
        ({"status": S.INPUT_REQUIRED}, [new[1].task_id]),
        ({"status_timestamp_after": since}, newest_first[:3]),
    ]:
        ids, page = await listed(**filters)
        assert (ids, page.total_size) == (expected, len(expected))
    for bad in ({"page_size": 101}, {"page_token": "nonsense"}, {"history_length": -1}):
        with pytest.raises(errors.InvalidParams):
            await listed(**bad)


async def test_push_configs_are_kept_and_used(client, remote, way):
    task_id = (await client.send("go", skill="interview")).task_id
    async with receiver() as hook:
        config = t.PushConfig(
            hook.url, "mine", task_id, "tok", t.PushAuthentication("Bearer", "s3")
        )
        assert await remote.call(op.CREATE_PUSH, config) == config
        assert await remote.call(op.GET_PUSH, t.PushConfigRef(task_id, "mine")) == config
        assert (await remote.call(op.LIST_PUSH, t.ListPushConfigsRequest(task_id))).configs == [
            config
        ]
        await client.cancel(task_id)
        ((headers, body),) = await eventually(lambda: hook.received)
    assert (headers["authorization"], headers["x-a2a-notification-token"]) == ("Bearer s3", "tok")
    if way[2] == "0.3":
        assert (body["kind"], body["status"]["state"]) == ("task", "canceled")
    else:
        assert body["statusUpdate"]["status"]["state"] == S.CANCELED
    for _ in range(2):
        await remote.call(op.DELETE_PUSH, t.PushConfigRef(task_id, "mine"))
    with pytest.raises(errors.TaskNotFound):
        await remote.call(op.GET_PUSH, t.PushConfigRef(task_id, "mine"))


async def test_the_extended_card_is_served(remote, way):
    card = await remote.call(op.EXTENDED_CARD, t.ExtendedCardRequest())
    assert card.name == "subject"
    assert bool(card.signatures) == (way[2] == "1.0"), "a translation cannot keep the signature"


async def test_refusals_name_their_cause(client, remote):
    ended = await client.send("x", skill="echo")
    waiting = await client.send("x", skill="interview")
    typed = message(skill="chunks", parts=[Part(data={"count": "many"})])
    for sent, error, text in [
        (message(parts=[]), errors.InvalidParams, "parts"),
        (message(skill="ecko"), errors.InvalidParams, "did you mean 'echo'"),
        (typed, errors.InvalidParams, r"data\.count"),
        (message(context_id="a\x00b"), errors.InvalidParams, "contextId"),
        (message(task_id="none"), errors.TaskNotFound, ""),
        (message(task_id=ended.task_id), errors.UnsupportedOperation, "completed"),
        (message(task_id=waiting.task_id, context_id="other"), errors.InvalidParams, "contextId"),
    ]:
        with pytest.raises(error, match=text or None):
            await remote.call(op.SEND, t.SendRequest(sent))
    with pytest.raises(errors.UnsupportedOperation):
        await anext(remote.stream(op.SUBSCRIBE, t.SubscribeRequest(ended.task_id)))


async def test_a_resumed_stream_goes_past_questions_that_were_answered(client, remote):
    stream = remote.stream(op.STREAM, t.SendRequest(message(skill="interview")))
    first, *_ = [frame async for frames in stream for frame in frames]
    request, headers = t.SubscribeRequest(first.event.task.id), {"last-event-id": first.position}
    for ending in (S.AUTH_REQUIRED, S.COMPLETED):
        assert (await client.send("yes", task_id=request.id)).state is ending
        stream = remote.stream(op.SUBSCRIBE, request, headers=headers)
        events = [event async for frames in stream for _, event in frames]
        assert events[-1].status.state is ending
