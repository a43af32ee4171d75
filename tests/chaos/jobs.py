"""The kinds of job in a chaos run: how each is sent, and what it must end as."""

import asyncio
from dataclasses import dataclass, field

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.errors import A2AError
from moot.protocol.lifecycle import ENDED, fold, pause_of
from tests.chaos.outside import insist

# A job's number picks its kind. An `outbound` one goes to the agent with no port, and a `call` one
# has its agent call that one. The earliest release knows only the first two kinds.
KINDS = ["plain", "ask", "sleep", "approval", "callback", "undo", "file", "outbound", "call"]
_MIX = [*KINDS, *["plain"] * 10, *["ask"] * 4]
CHUNKS = 4
UNDO = 3  # the number of the undo among a job's effects
CHILD = 10**9  # This is added to a job's number for the task that it calls.


@dataclass(slots=True)
class Job:
    number: int
    kind: str
    has_webhook: bool
    task_id: str = ""
    runs: list | None = None  # the run of each step that its result names
    outcome: tuple | None = None  # It is kept until the webhook has had every event.
    problems: list = field(default_factory=list)

    @classmethod
    def numbered(cls, number, kinds):
        kind = _MIX[number % len(_MIX)]
        return cls(number, kind if kind in kinds else "plain", number % 10 == 0)

    @property
    def content(self):
        return b"%d," % self.number * 2000


async def perform(job, mesh):
    """Stream a job to its end, and note what is wrong with it."""
    remote = mesh.laptop if job.kind == "outbound" else mesh.worker
    parts, events = [t.Part(data={"job": job.number, "kind": job.kind})], []
    if job.kind == "file":
        uploaded = await insist(mesh.http, "POST", mesh.uploads, mesh.headers, content=job.content)
        parts.append(t.Part(url=uploaded.json()["url"]))
    request = t.SendRequest(
        t.Message(t.new_id(), t.Role.USER, parts, metadata={"skill": "work"}),
        t.SendConfiguration([], t.PushConfig(mesh.hook.url) if job.has_webhook else None),
    )
    try:
        for _ in range(1 + (job.kind == "ask")):
            async for frames in remote.stream(op.STREAM, request):
                events += [event for _, event in frames]
                _notice_holds(job, frames, mesh)
            job.task_id = events[0].task.id
            answer = t.Message(t.new_id(), t.Role.USER, [t.Part(text="yes")], "", job.task_id)
            request = t.SendRequest(answer)
        task = await remote.call(op.GET_TASK, t.GetTaskRequest(job.task_id))
    except A2AError as error:
        job.problems.append(f"it failed with {type(error).__name__}: {error}")
        return
    if outcome(fold(events)) != outcome(task):
        job.problems.append("its stream does not add up to the stored task")
    job.outcome = outcome(task) if job.has_webhook else None
    job.problems += await _check_result(job, task, mesh)


def _notice_holds(job, frames, mesh):
    for _, event in frames:
        about = event.task or event.status_update
        held = pause_of(about.metadata).get("held") if about else None
        if held and not (held["reason"] == "version" and mesh.version > 1):
            job.problems.append(f"it was wrongly held: {held}")


def outcome(task):
    """Return what every view of a task must agree on. Each has links of its own."""
    parts = [[part.text or part.data or part.filename for part in a.parts] for a in task.artifacts]
    return task.status, parts


async def _check_result(job, task, mesh):
    state = t.TaskState.REJECTED if job.kind == "undo" else t.TaskState.COMPLETED
    if task.status.state is not state or pause_of(task.metadata):
        return [f"it ended as {task.status}, with {task.metadata}"]
    told = {"ask": "yes;", "approval": f"ok {job.number};", "callback": f"paid {job.number};"}
    text = told.get(job.kind, "") + "".join(f"{job.number}.{n}," for n in range(CHUNKS))
    named = {artifact.artifact_id.partition("-")[0]: artifact for artifact in task.artifacts}
    files = [part for artifact in task.artifacts for part in artifact.parts if part.url]
    expected = 1 + (job.kind != "undo") + (job.kind == "file")
    if len(task.artifacts) != expected or named["output"].text != text:
        return [f"its result is wrong: {task.artifacts}"]
    if job.kind == "undo":
        mesh.note("ended", job.number, UNDO, "-")
    else:
        job.runs = named["result"].parts[0].data["runs"]
    if job.kind == "file":
        copy = await insist(mesh.http, "GET", files[0].url, {})
        if copy.content != job.content.replace(b",", b";"):
            return ["its file is wrong"]
    return []


async def misbehave(remote, skill):
    """Return what is wrong with the way that a task of one of the two bad skills ended."""
    message = t.Message(t.new_id(), t.Role.USER, [t.Part(text="go")], metadata={"skill": skill})
    immediately = t.SendConfiguration(return_immediately=True)
    task = (await remote.call(op.SEND, t.SendRequest(message, immediately))).task
    while task.status.state not in ENDED:
        await asyncio.sleep(0.5)
        task = await remote.call(op.GET_TASK, t.GetTaskRequest(task.id))
    expected = t.TaskState.FAILED if skill == "crash" else t.TaskState.COMPLETED
    return [] if task.status.state is expected else [f"the {skill} task ended as {task.status}"]
