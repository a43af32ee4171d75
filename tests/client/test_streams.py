"""Streams are exact, however the connection or the agent behaves."""

import json

import pytest

from moot.protocol import errors
from moot.protocol import types as t
from moot.protocol.extensions import DEDUPE, RESUME
from moot.protocol.operations import STREAM, SUBSCRIBE
from tests.support.scripted import (
    chunk,
    error,
    hang_up,
    respond,
    result,
    said,
    silence,
    snapshot,
    sse,
    status,
    stream,
    task,
)

MOOT = [RESUME, DEDUPE]
WORKING, DONE = snapshot("WORKING"), status("COMPLETED")
OPENING = sse(WORKING, "1")
ANSWER = t.SendRequest(t.Message("m2", t.Role.USER, [t.Part(text="red")], task_id="t1"))
SUBSCRIPTION = (SUBSCRIBE, t.SubscribeRequest("t1"))
UNSUPPORTED = respond(error(-32004))


@pytest.mark.parametrize("ending", ["cut", "end", "hang", "error"])
async def test_resumes_from_the_last_position(play, ending):
    log = [WORKING, *(chunk(f"{n} ") for n in range(40)), DONE]

    async def five_more(peer):
        at = int(peer.headers.get("last-event-id", 0))
        end = len(log) if at >= 10 else at + 6
        events = [sse(WORKING, str(at)), *(sse(log[n], str(n)) for n in range(at + 1, end))]
        if ending == "error":
            retry = error(errors.Unavailable.code)
            retry["error"]["data"] = [{"retryDelay": "0.01s"}]
            await stream(b"".join(events) + sse(retry))(peer)
        else:
            await stream(*events, b"id: 99\ndata: {", then=ending)(peer)

    agent = await play(five_more, extensions=MOOT, idle_timeout=0.3 if ending == "hang" else 20)
    assert await agent.stream() == ["task working", *(f"+{n} " for n in range(40)), "completed"]
    assert [frame.position for frame in agent.frames] == [str(n) for n in range(42)]
    assert agent.methods[:2] == ["SendStreamingMessage", "SubscribeToTask"]


async def test_gives_up_when_resuming_brings_nothing(play):
    agent = await play(stream(OPENING), extensions=MOOT, reconnect_timeout=0.3)
    with pytest.raises(errors.Unavailable, match="before the task had settled"):
        await agent.stream()
    assert agent.story == ["task working"]
    assert len(agent.requests) > 1


async def test_a_remote_that_does_not_retry_still_resumes(play):
    steps = (stream(OPENING), hang_up, stream(OPENING, sse(DONE, "2")))
    agent = await play(*steps, extensions=MOOT, retry=False)
    assert await agent.stream() == ["task working", "completed"]


async def test_a_send_is_repeated_only_for_an_agent_that_deduplicates(play):
    safe = await play(hang_up, stream(), stream(WORKING, DONE), extensions=[DEDUPE])
    assert await safe.stream() == ["task working", "completed"]
    assert {request.body["params"]["message"]["messageId"] for request in safe.requests} == {"m1"}
    for options in ({}, {"extensions": MOOT, "retry": False}):
        agent = await play(hang_up, **options)
        with pytest.raises(errors.Unavailable) as raised:
            await agent.stream()
        assert len(agent.requests) == 1
        assert not isinstance(raised.value, errors.Unreachable)


@pytest.mark.parametrize(
    "later",
    [
        pytest.param([stream(snapshot("WORKING", "a", "b"), chunk("c"), DONE)], id="snapshot"),
        pytest.param([stream(snapshot("WORKING", "ab"), chunk("c"), DONE)], id="merged-text"),
        pytest.param(
            [
                stream(snapshot("WORKING", "a", "b"), chunk("b"), chunk("c"), DONE),
                result(task("COMPLETED", "a", "b", "c")),
            ],
            id="chunk-repeated-after-snapshot",
        ),
        pytest.param(
            [
                stream(chunk("c"), DONE),
                result(task("WORKING", "a", "b")),
                result(task("COMPLETED", "a", "b", "c")),
            ],
            id="no-snapshot",
        ),
        pytest.param(
            [
                UNSUPPORTED,
                result(task("WORKING")),
                hang_up,
                result(task("WORKING", "a", "b")),
                result(task("COMPLETED", "abc")),
            ],
            id="no-resubscribing",
        ),
    ],
)
async def test_other_vendors_give_only_the_difference(play, later):
    agent = await play(stream(WORKING, chunk("a", append=False), then="cut"), *later)
    assert await agent.stream() == ["task working", "=a", "+b", "+c", "completed"]
    assert agent.methods.count("SendStreamingMessage") == 1


async def test_a_rewritten_artifact_is_replaced(play):
    agent = await play(stream(WORKING, chunk("draft")), UNSUPPORTED, result(task("COMPLETED", "z")))
    assert await agent.stream() == ["task working", "+draft", "=z", "completed"]


async def test_a_cut_stream_is_never_taken_for_a_finished_one(play):
    agent = await play(stream(WORKING, chunk("a")), respond(error(-32001)))
    with pytest.raises(errors.TaskNotFound):
        await agent.stream()


@pytest.mark.parametrize(
    ("step", "story"),
    [
        (stream(chunk("a"), DONE), ["task submitted", "+a", "completed"]),
        (stream({"message": said("hi")}, then="hang"), ["message hi"]),
        (stream(WORKING, {"message": said("hi")}), ["task working", "message hi"]),
        (stream(WORKING, DONE, chunk("late"), then="hang"), ["task working", "completed"]),
        (
            stream(WORKING, chunk("a"), snapshot("COMPLETED", "a", "b")),
            ["task working", "+a", "+b", "completed"],
        ),
        (
            stream(b"event: ping\ndata: ping\n\ndata:\n\n", WORKING, sse(DONE).strip()),
            ["task working", "completed"],
        ),
        (result(snapshot("COMPLETED", "a")), ["task completed"]),
        (respond([WORKING, DONE]), ["task working", "completed"]),
        (stream(snapshot("INPUT_REQUIRED"), then="hang"), ["task input-required"]),
    ],
)
async def test_odd_streams(play, step, story):
    agent = await play(step)
    assert await agent.stream() == story
    assert len(agent.requests) == 1


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (respond(error(-32005)), errors.ContentTypeNotSupported),
        (stream(error(-32005)), errors.ContentTypeNotSupported),
        (stream(json.dumps(error(-32005)).encode()), errors.ContentTypeNotSupported),
        (stream(b"event: error\ndata: it broke\n\n"), errors.A2AError),
        (respond(b"<h1>No</h1>", 403), errors.Forbidden),
        (respond(b"<h1>Sign in</h1>"), errors.InvalidAgentResponse),
        (stream(b"data: {]\n\n"), errors.InvalidAgentResponse),
        (stream({"nothing": 1}), errors.InvalidAgentResponse),
    ],
)
async def test_an_error_in_place_of_a_stream_comes_from_the_first_iteration(play, step, kind):
    agent = await play(step)
    with pytest.raises(errors.A2AError) as raised:
        await anext(agent.remote.stream(STREAM, agent.request))
    assert type(raised.value) is kind


async def test_an_error_inside_a_stream_follows_the_events_before_it(play):
    agent = await play(stream(sse(WORKING) + sse(chunk("a")) + sse(error(-32603, "it broke"))))
    with pytest.raises(errors.A2AError, match="it broke"):
        await agent.stream()
    assert agent.story == ["task working", "+a"]


async def test_non_ascii_text_split_between_bytes(play):
    text = "日本語 🙂 a\u2028b\u0085c"
    raw = b"\xef\xbb\xbf" + sse(WORKING) + sse(chunk(text)) + sse(DONE)
    agent = await play(stream(*(step for byte in raw for step in (bytes([byte]), 0.0))))
    assert await agent.stream() == ["task working", f"+{text}", "completed"]


async def test_an_old_question_does_not_end_the_stream(play):
    step = stream(snapshot("INPUT_REQUIRED"), status("WORKING"), status("INPUT_REQUIRED"), DONE)
    for opening in ((STREAM, ANSWER), SUBSCRIPTION):
        agent = await play(step)
        assert await agent.stream(*opening) == ["task input-required", "working", "input-required"]


async def test_an_answer_may_meet_the_next_question_at_once(play):
    agent = await play(stream(snapshot("INPUT_REQUIRED")))
    assert await agent.stream(STREAM, ANSWER) == ["task input-required"]
    steps = (stream(snapshot("INPUT_REQUIRED"), then="cut"), result(task("INPUT_REQUIRED")))
    agent = await play(*steps)
    assert await agent.stream(STREAM, ANSWER) == ["task input-required"]


async def test_a_subscription_begins_with_the_task_even_if_the_agent_does_not(play):
    steps = (stream(chunk("b")), result(task("WORKING", "a", "b")), result(task("FAILED", "ab")))
    agent = await play(*steps)
    assert await agent.stream(*SUBSCRIPTION) == ["task working", "failed"]
    assert agent.frames[0].event.task.artifacts[0].text == "ab"


async def test_an_agent_that_cannot_stream_is_polled(play):
    steps = (result(WORKING), result(task("COMPLETED", history=[said("the answer")])))
    honest = await play(*steps, streaming=False)
    boastful = await play(respond(error(-32601)), *steps)
    for agent in (honest, boastful):
        assert await agent.stream() == ["task working", "completed"]
        assert agent.frames[-1].event.status.message.text == "the answer"
        assert agent.methods[-2:] == ["SendMessage", "GetTask"]


async def test_a_quiet_agent_lives_and_a_silent_one_times_out(play):
    quiet = await play(stream(WORKING, *[0.05, b": ping\n\n"] * 15, DONE), idle_timeout=0.5)
    assert await quiet.stream() == ["task working", "completed"]
    for step in (silence, stream(then="hang"), stream(WORKING, then="hang")):
        with pytest.raises(errors.TimedOut, match="idle_timeout"):
            await (await play(step, idle_timeout=0.1)).stream()


async def test_keep_alives_do_not_outlast_the_total(play):
    agent = await play(stream(WORKING, *[0.02, b": ping\n\n"] * 500), total_timeout=0.2)
    with pytest.raises(errors.TimedOut, match=r"within 0\.2 s"):
        await agent.stream()


@pytest.mark.parametrize(
    "step",
    [
        stream(b"data: " + b"x" * 3000, then="hang"),
        stream(b"data: x\n" * 3000, then="hang"),
        stream(b"{" + b" " * 3000, then="hang"),
        stream(WORKING, *[chunk("x" * 500)] * 6, then="hang"),
    ],
)
async def test_events_and_their_sum_are_bounded(play, step):
    with pytest.raises(errors.InvalidAgentResponse, match="max_task_size"):
        await (await play(step, max_task_size=900, max_body=1)).stream()


async def test_rest_subscribes_with_either_verb(play):
    bare = b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in (WORKING, DONE))
    agent = await play(respond(status=405), stream(bare), binding="HTTP+JSON")
    assert await agent.stream(*SUBSCRIPTION) == ["task working", "completed"]
    assert [request.verb for request in agent.requests] == ["POST", "GET"]
    with pytest.raises(errors.TaskNotFound):
        await (await play(respond(status=404), binding="HTTP+JSON")).stream(*SUBSCRIPTION)


async def test_polling_refuses_an_ended_task_as_a_stream_would(play):
    with pytest.raises(errors.UnsupportedOperation):
        await (await play(result(task("COMPLETED")), streaming=False)).stream(*SUBSCRIPTION)
