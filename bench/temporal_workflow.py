"""Temporal's side of `bench.steps`. Temporal needs a workflow at the top level of a module."""

from datetime import timedelta

from temporalio import activity, workflow

_TIMEOUT = timedelta(minutes=1)


@activity.defn
async def step(text: str) -> str:
    return text


@workflow.defn
class TenSteps:
    @workflow.run
    async def run(self, text: str, is_local: bool) -> str:
        execute = workflow.execute_local_activity if is_local else workflow.execute_activity
        for _ in range(10):
            text = await execute(step, text, start_to_close_timeout=_TIMEOUT)
        return text
