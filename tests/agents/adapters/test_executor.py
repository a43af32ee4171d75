"""An a2a-sdk executor behaves under Moot as it does under the SDK's own request handler."""

import asyncio
import copy

import httpx
import pytest
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, AgentSkill, Message, Part, Role, SendMessageRequest
from a2a.types import TaskState as SdkState
from a2a.utils.errors import InvalidParamsError

import moot
from moot import TaskState
from moot.protocol.errors import UsageError
from moot_agents import from_executor
from tests.support.runtime import crash, serving
from tests.support.waiting import eventually

CARD = AgentCard(
    name="desk",
    description="Books trips.",
    version="2.1.0",
    default_input_modes=["text/plain"],
    skills=[AgentSkill(id="book", name="Book", description="Books a trip.", tags=["travel"])],
)


class Desk(AgentExecutor):
    """Does what the words of each message say, in order."""

    def __init__(self):
        self.calls, self.cancels, self.gate = [], [], asyncio.Event()

    def calls_of(self, task_id):
        return [each for each in self.calls if each.task_id == task_id]

    async def execute(self, context, event_queue):
        context.current_task = copy.deepcopy(context.current_task)  # The SDK changes it later.
        self.calls.append(context)
        words = context.get_user_input().split()
        if words == ["hello"]:
            await event_queue.enqueue_event(new_text_message("Hello!"))
            return
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        moves = {
            "work": task.start_work,
            "ask": task.requires_input,
            "auth": task.requires_auth,
            "done": task.complete,
            "fail": task.failed,
            "reject": task.reject,
        }
        for word in words:
            if word in moves:
                await moves[word](task.new_agent_message([Part(text=f"said {word}")]))
            elif word == "note":
                await task.update_status(SdkState.TASK_STATE_WORKING, metadata={"seat": "4A"})
            elif word == "file":
                parts = [Part(raw=b"\0\xff", filename="t.bin", media_type="image/png")]
                await task.add_artifact(parts, "ticket", "Ticket", {"n": 1}, last_chunk=True)
            elif word == "wait":
                await self.gate.wait()
            elif word == "raise":
                raise KeyError("a secret")
            elif word == "invalid":
                raise InvalidParamsError(message="No such city")
            else:
                chunk = [Part(text=word.removeprefix("+"))]
                await task.add_artifact(chunk, "plan", "Plan", append=word.startswith("+"))

    async def cancel(self, context, event_queue):
        self.cancels.append(context)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()
        raise NotImplementedError


@pytest.fixture(scope="module")
async def desk():
    executor = Desk()
    async with serving(from_executor(executor, CARD), user="ada") as served:
        served.executor = executor
        yield served


async def start(served, text):
    """Send a message whose turn stops at `wait`, and return once its first chunk is stored."""
    async for event in served.client.stream(text):
        if event.artifact_update:
            return event.artifact_update.task_id
    raise AssertionError("the task wrote nothing")


async def test_the_card_keeps_its_texts_and_is_signed(desk):
    card = await desk.client.card()
    assert (card.name, card.version, card.skills[0].tags) == ("desk", "2.1.0", ["travel"])
    assert card.signatures and card.supported_interfaces[0].url.startswith(desk.client.url)


async def test_a_bare_message_is_the_result_and_the_executor_sees_its_caller(desk):
    reply = await desk.client.send([moot.Part(text="hello"), moot.Part(bytes=b"\xff")])
    assert (reply.state, reply.text) == (TaskState.COMPLETED, "Hello!")
    [call] = desk.executor.calls_of(reply.task_id)
    assert call.current_task is None and call.message.parts[1].raw == b"\xff"
    assert call.call_context.user.user_name == "ada"


async def test_each_turn_sees_its_own_request(desk):
    headers = {"a2a-version": "1.0", "authorization": f"Bearer {desk.client._mesh.token('ada')}"}
    task_id = ""
    async with httpx.AsyncClient(base_url=desk.client.url, headers=headers) as http:
        for text in ("ask", "done"):
            message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
            body = {
                "message": {**message, "taskId": task_id},
                "metadata": {"step": text},
                "configuration": {"acceptedOutputModes": [f"text/{text}"]},
            }
            asked = {"a2a-extensions": f"urn:{text}"}
            response = await http.post("/rest/message:send", json=body, headers=asked)
            task_id = response.json()["task"]["id"]
            call = desk.executor.calls_of(task_id)[-1]
            assert (call.metadata, call.requested_extensions) == ({"step": text}, {f"urn:{text}"})
            assert call.configuration.accepted_output_modes == [f"text/{text}"]


async def test_chunks_stream_with_their_own_ids(desk):
    events = [each async for each in desk.client.stream("work a file +b done")]
    chunks = [each.artifact_update for each in events if each.artifact_update]
    assert [(c.artifact.artifact_id, c.append, c.last_chunk) for c in chunks] == [
        ("plan", False, False),
        ("ticket", False, True),
        ("plan", True, False),
    ]
    said = [each.status.message.text for each in events if each.status and each.status.message]
    assert said == ["said work", "said done"]
    plan, ticket = (await desk.client.get(chunks[0].task_id)).artifacts
    assert (plan.name, plan.text) == ("Plan", "ab")
    assert (ticket.parts[0].bytes, ticket.metadata) == (b"\0\xff", {"n": 1})


async def test_follow_ups_get_the_task_that_the_sdk_would_give(desk):
    def seen(calls):
        return [
            task
            and (
                task.status.state,
                task.status.message.parts,
                [(each.role, each.parts) for each in task.history],
                task.artifacts,
                task.metadata,
            )
            for task in (call.current_task for call in calls)
        ]

    texts = ["work a note file ask", "+b work auth", "+c ask", "+d done"]
    original, task_id = Desk(), ""
    handler = DefaultRequestHandler(original, InMemoryTaskStore(), CARD)
    for text in texts:
        message = Message(message_id=text, role=Role.ROLE_USER, parts=[Part(text=text)])
        message.task_id = task_id
        request = SendMessageRequest(message=message)
        task_id = (await handler.on_message_send(request, ServerCallContext())).id
    task_id, states = "", []
    for text in texts:
        reply = await desk.client.send(text, task_id=task_id)
        task_id = reply.task_id
        states.append(reply.state.label)
    assert states == ["input-required", "auth-required", "input-required", "completed"]
    calls = desk.executor.calls_of(task_id)
    assert [call.get_user_input() for call in calls] == texts
    assert seen(calls) == seen(original.calls)
    assert (await desk.client.get(task_id)).artifacts[0].text == "abcd"


@pytest.mark.parametrize(
    ("text", "state", "reason"),
    [
        ("fail", TaskState.FAILED, "said fail"),
        ("reject", TaskState.REJECTED, "said reject"),
        ("invalid", TaskState.FAILED, "No such city"),
        ("raise", TaskState.FAILED, "internal error"),
        ("work", TaskState.FAILED, "without ending its task"),
        ("+a", TaskState.FAILED, "nonexistent artifact"),
        ("done late raise", TaskState.COMPLETED, "said done"),
    ],
)
async def test_how_a_task_ends(desk, text, state, reason):
    *_, last = [each async for each in desk.client.stream(text)]
    assert last.status.state is state and reason in last.status.message.text
    assert "secret" not in last.status.message.text
    assert last.status_update.task_id not in [each.task_id for each in desk.executor.cancels]


@pytest.mark.parametrize(
    ("text", "state"),
    [("a wait done", SdkState.TASK_STATE_WORKING), ("a ask", SdkState.TASK_STATE_INPUT_REQUIRED)],
)
async def test_cancel_reaches_the_executor_once(desk, text, state):
    task_id = await start(desk, text) if "wait" in text else (await desk.client.send(text)).task_id
    assert (await desk.client.cancel(task_id)).status.state is TaskState.CANCELED
    await desk.client.result(task_id)
    [cancel] = await eventually(lambda: [c for c in desk.executor.cancels if c.task_id == task_id])
    assert cancel.current_task.status.state == state
    assert len(desk.executor.calls_of(task_id)) == 1


async def test_a_crash_in_mid_turn_fails_the_task(desk):
    task_id = await start(desk, "a wait done")
    await crash(desk.worker, task_id)
    desk.worker.woken("")
    reply = await desk.client.result(task_id)
    assert reply.state is TaskState.FAILED and "not safe to run again" in reply.text
    assert len(desk.executor.calls_of(task_id)) == 1
    assert task_id not in [each.task_id for each in desk.executor.cancels]


async def test_with_resume_only_the_turn_that_was_cut_off_runs_again():
    executor = Desk()
    async with serving(from_executor(executor, CARD, resume=True)) as served:
        task_id = (await served.client.send("a ask")).task_id
        served.client.crash("turn", after=True)
        reply = await served.client.send("+b done", task_id=task_id)
    assert reply.text == "ab"
    assert [call.get_user_input() for call in executor.calls] == ["a ask", "+b done", "+b done"]


def test_wrong_arguments_are_named():
    with pytest.raises(UsageError, match="instance"):
        from_executor(Desk, CARD)
    with pytest.raises(UsageError, match="AgentCard or a dict"):
        from_executor(Desk(), None)
