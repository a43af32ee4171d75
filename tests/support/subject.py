"""Talking to tests/support/agents/subject.py."""

from moot import Part
from moot.protocol.lifecycle import SETTLED
from moot.protocol.types import new_id
from tests.support.services import AGENTS
from tests.support.waiting import eventually

SUBJECT = AGENTS / "subject.py"
FORTY = "".join(f"{number}," for number in range(40))


class Job:
    """One task's marks and gate."""

    def __init__(self, folder):
        self.stem = folder / new_id()
        self.text = str(self.stem)

    def parts(self, **data):
        return [Part(text=self.text), Part(data=data)]

    @property
    def marks(self):
        path = self.stem.with_suffix(".marks")
        return path.read_text().splitlines() if path.exists() else []

    def open(self):
        self.stem.with_suffix(".open").touch()


def output(task):
    return "".join(artifact.text for artifact in task.artifacts)


def chunks_of(events):
    return "".join(e.artifact_update.artifact.text for e in events if e.artifact_update)


async def task_when(client, task_id, condition):
    async def check():
        task = await client.get(task_id)
        return task if condition(task) else None

    return await eventually(check, what=f"task {task_id}")


async def settled(client, task_id):
    return await task_when(client, task_id, lambda task: task.status.state in SETTLED)


async def start(client, job, skill, until=""):
    """Open a task, and give its id once its stored output ends with `until`."""
    task_id = (await client.send(job.text, skill=skill, wait=False)).task_id
    await task_when(client, task_id, lambda task: job.marks and output(task).endswith(until))
    return task_id
