"""Serves an OpenAI Agents SDK agent as a Moot agent, and offers the mesh to it as tools."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import openai
from agents.tool_context import ToolContext

import agents as sdk
from moot import Agent, Context, Exhausted, Failed, MootError, Rejected
from moot.kit import UsageError, loads
from moot_agents.adapters.conversation import as_json, chat, endpoint_failure, offered, use
from moot_agents.adapters.openai_agents.records import Recorder
from moot_agents.approval import refusal
from moot_agents.mesh_tools import MeshTool
from moot_agents.prices import read_prices
from moot_agents.wrapping import wrap

_LONGEST_QUOTE = 300
_current: ContextVar[Context] = ContextVar("task")


def from_openai_agent(
    agent: sdk.Agent[Any],
    name: str = "",
    description: str = "",
    *,
    context: Callable[[Context], Any] | None = None,
    max_turns: int = 10,
    run_config: sdk.RunConfig | None = None,
    tracing: bool = False,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    **options: Any,
) -> Agent:
    """Make a Moot agent of an OpenAI Agents SDK agent.

    Its model and tool calls are recorded, and its approvals go to the caller as questions.

    Args:
        agent: The SDK's agent.
        name: The agent's name. By default it is made from the SDK agent's name.
        description: What the agent does. By default it is the SDK agent's `handoff_description`.
        context: A function that makes the SDK's run context from the task's Context.
        max_turns: The most turns that the SDK may take in one task.
        run_config: The SDK's configuration for each run.
        tracing: Whether the SDK may upload its traces.
        prices: What a million tokens cost, by the model's name, as in
            `{"gpt-5": {"input": 1.25, "output": 10}}`. Other models' tokens cost nothing.
        **options: `tags`, `examples` and `resume` as for `Agent.skill`, and the keywords of
            `Agent`.

    Returns:
        An agent that runs the SDK's agent for each task.

    Raises:
        UsageError: `agent` is not an `agents.Agent`.
    """
    if not isinstance(agent, sdk.Agent):
        kind = type(agent)
        raise UsageError(
            f"from_openai_agent takes an agents.Agent, not {kind.__module__}.{kind.__name__}"
        )
    config, priced = run_config or sdk.RunConfig(), read_prices(prices)
    # The copies carry the chosen model, wrapped.
    running = replace(config, model=None, tracing_disabled=config.tracing_disabled or not tracing)

    async def handle(ctx: Context) -> Any:
        _current.set(ctx)
        recorder = Recorder(ctx, config, priced)
        try:
            own = context(ctx) if context else None
            output = await _run(recorder, recorder.copy(agent), own, max_turns, running)
        except (sdk.AgentsException, openai.OpenAIError) as error:
            if reason := _explained(error, max_turns):
                raise reason from None
            raise
        return None if output == recorder.said else as_json(output)

    if not options.get("card"):
        name = name or re.sub(r"[^a-z0-9._]+", "-", agent.name.lower()).strip("-._")
    return wrap(handle, name, description or agent.handoff_description or "", **options)


async def _run(
    recorder: Recorder, agent: sdk.Agent[Any], context: Any, max_turns: int, config: sdk.RunConfig
) -> Any:
    given: Any = chat(recorder.ctx)
    while True:
        result = sdk.Runner.run_streamed(agent, given, context, max_turns, run_config=config)
        try:
            async for _ in result.stream_events():
                pass
        except BaseException:
            result.cancel()
            raise
        if not result.interruptions:
            return result.final_output
        given, context = result.to_state(), None  # The state holds the context.
        for call in result.interruptions:
            if not any(call.agent is twin for _, twin in recorder.copies.values()):
                raise Failed(
                    f"The tool {call.name} needs approval inside an agent that is used as a tool; "
                    "hand off to that agent, or serve it and call it through the mesh"
                )
            if reason := await refusal(recorder.ctx, call.name or "", _shown(call.arguments)):
                given.reject(call, rejection_message=reason)
            else:
                given.approve(call)


def _shown(arguments: str | None) -> dict[str, Any]:
    with suppress(MootError):
        if isinstance(value := loads(arguments or "{}"), dict):
            return value
    return {"input": arguments}


def _explained(error: BaseException | None, max_turns: int) -> Exception | None:
    """A reason that the caller may read, if there is one."""
    match error:
        case None | Failed() | Rejected():
            return error
        case sdk.MaxTurnsExceeded():
            return Exhausted.of("max_turns", max_turns)
        case sdk.InputGuardrailTripwireTriggered():
            guardrail = error.guardrail_result.guardrail.get_name()
            return Rejected(f"The guardrail {guardrail} refused the request")
        case sdk.OutputGuardrailTripwireTriggered():
            guardrail = error.guardrail_result.guardrail.get_name()
            return Failed(f"The guardrail {guardrail} refused the answer")
        case sdk.ModelRefusalError():
            return Failed(f"The model declined to answer ({error.refusal[:_LONGEST_QUOTE]})")
        case sdk.ModelBehaviorError() if "finish_reason='length'" in str(error):
            return Failed("The model's reply was cut short by the limit on its output")
        case sdk.ModelBehaviorError():
            return Failed("The model named an unknown tool, or gave output of the wrong form")
        case openai.APIError():
            return endpoint_failure(error)
        case openai.OpenAIError() if "OPENAI_API_KEY" in str(error):
            return Failed("The agent has no key for its model; set OPENAI_API_KEY")
    return _explained(error.__cause__, max_turns)  # The SDK wraps what a tool raises.


def openai_agent_tools(only: Sequence[str] | None = None) -> list[sdk.Tool]:
    """Make OpenAI Agents SDK tools that let a model use the other agents of the mesh.

    Args:
        only: The names of the agents that the model may find and call. By default it may use the
            whole mesh.

    Returns:
        The tools `find_agents` and `call_agent`. They work only in an agent that is served by
        `from_openai_agent`.
    """
    return [_tool(each) for each in offered(only)]


def _tool(tool: MeshTool) -> sdk.Tool:
    async def invoke(context: ToolContext[Any], arguments: str) -> str:
        if (ctx := _current.get(None)) is None:
            raise UsageError(f"the tool {tool.name} works only under from_openai_agent")
        return await use(ctx, tool, arguments)

    return sdk.FunctionTool(
        tool.name, tool.description, tool.schema, invoke, strict_json_schema=False
    )
