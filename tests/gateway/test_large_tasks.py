"""A task within `max_task_size` can be read and cancelled, in whatever form it travels."""

import pytest

from moot import Agent, Context, Part, TaskState
from moot.protocol.errors import InvalidAgentResponse
from tests.gateway.mesh import running_mesh

LIMITS = {"max_task_size": 50_000, "max_body": 2000}
FORMS = [("jsonrpc", "1.0"), ("jsonrpc", "0.3"), ("rest", "1.0"), ("rest", "0.3"), ("grpc", "1.0")]
# Each is about 44,000 bytes as it is stored, and grows most in one form or another.
CONTENTS = {
    "parts": [Part(data=1)] * 4000,
    "digits": [Part(data={"digits": [1] * 22_000})],
    "escapes": [Part(text="\x85" * 22_000)],
    "bytes": [Part(bytes=bytes(33_000))],
}


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    agent = Agent("filler", "Fills its task.")

    @agent.skill()
    async def fill(ctx: Context) -> None:
        """Write, and then wait for an answer."""
        await ctx.artifact(CONTENTS[ctx.text])
        await ctx.ask("More?")

    async with running_mesh(tmp_path_factory.mktemp("mesh"), agent, **LIMITS) as running:
        yield running


def client(mesh, form, **limits):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in limits.items():
            patch.setenv(f"MOOT_{name.upper()}", str(value))
        return mesh.client("filler", binding=form[0], version=form[1])


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize("form", FORMS, ids="-".join)
async def test_a_full_task_is_streamed_read_and_cancelled(mesh, form, content):
    async with client(mesh, form, **LIMITS) as caller:
        events = [event async for event in caller.stream(content)]
        task_id = events[0].task.id
        for task in (await caller.get(task_id), await caller.cancel(task_id)):
            assert task.artifacts[0].parts == CONTENTS[content]
        assert task.status.state is TaskState.CANCELED


@pytest.mark.parametrize("form", FORMS, ids="-".join)
async def test_a_cancel_succeeds_though_its_response_cannot_be_read(mesh, form):
    task_id = (await mesh.send("bytes", "filler")).task_id
    async with client(mesh, form, max_task_size=1000, max_body=1000) as caller:
        with pytest.raises(InvalidAgentResponse, match="max_task_size"):
            await caller.get(task_id)
        assert (await caller.cancel(task_id)).status.state is TaskState.CANCELED
    async with mesh.client("filler") as caller:
        assert (await caller.get(task_id)).status.state is TaskState.CANCELED
