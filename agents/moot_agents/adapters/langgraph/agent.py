"""Serves a LangGraph graph as an agent, and offers the mesh to it as tools."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import msgspec
from langchain_core.messages import convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.channels import BaseChannel
from langgraph.config import get_config
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from moot import Agent, Context, Part, Rejected
from moot.kit import UsageError, dumps, to_parts, unknown_name, well_formed
from moot_agents.adapters.conversation import as_json, chat, offered, use
from moot_agents.adapters.langgraph.run import Graph, GraphRun, current
from moot_agents.adapters.langgraph.serializer import forget
from moot_agents.mesh_tools import MeshTool
from moot_agents.prices import read_prices
from moot_agents.wrapping import wrap


def from_langgraph(
    graph: Graph | StateGraph[Any, Any, Any, Any],
    name: str = "",
    description: str = "",
    *,
    input: Callable[[Context], Any] | None = None,
    output: Callable[[Any], Any] | None = None,
    stream: bool | Collection[str] = True,
    config: RunnableConfig | None = None,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    **options: Any,
) -> Agent:
    """Make an agent of a LangGraph graph.

    The graph's checkpoints go to the agent's store, and its interrupts go to the caller as
    questions.

    Args:
        graph: A compiled graph, or a StateGraph, which is then compiled.
        name: The agent's name. It may be left out if a card file gives one.
        description: What the agent does.
        input: A function that makes the graph's input from the task's Context. By default the input
            follows from the graph's input schema.
        output: A function that makes the task's result from the graph's output. By default the
            result is the structured response, else the last message, else the whole output.
        stream: The names of the nodes whose models' text is streamed. True means every node, and
            False means none.
        config: The LangGraph configuration for each run.
        prices: What a million tokens cost, by the model's name, as in
            `{"gpt-5": {"input": 1.25, "output": 10}}`. Other models' tokens cost nothing.
        **options: `tags`, `examples` and `resume` as for `Agent.skill`, and the keywords of
            `Agent`.

    Returns:
        An agent that runs the graph for each task.

    Raises:
        UsageError: `graph` is not a graph, `stream` names an unknown node, or the agent has no
            name.
    """
    compiled = graph.compile() if isinstance(graph, StateGraph) else graph
    if not isinstance(compiled, Pregel):
        raise UsageError(f"from_langgraph takes a graph, not {type(graph).__name__}")
    streamed, priced = _checked(stream, compiled), read_prices(prices)
    make_input, make_result = input or _usual_input(compiled), output or _usual_result

    async def handle(ctx: Context) -> list[Part] | None:
        async def run() -> Any:
            going = GraphRun(ctx, compiled, config or {}, streamed, priced)
            result = make_result(await going.finish(make_input(ctx)))
            result = well_formed(result)
            if result is None or (isinstance(result, str) and result in ("", *going.listener.said)):
                return []
            return msgspec.to_builtins([_jsonable(part) for part in to_parts(result)])

        # Inside one step, a node that has finished is stored even while the agent is stopping.
        try:
            parts = await ctx.step("graph", run)
        except Exception:  # A question is a cancellation, after which the values are needed.
            forget(ctx.task_id)
            raise
        forget(ctx.task_id)
        return msgspec.convert(parts, list[Part]) or None

    return wrap(handle, name, description, **options)


def _checked(stream: bool | Collection[str], graph: Graph) -> bool | Collection[str]:
    if isinstance(stream, bool):
        return stream
    nodes = {stream} if isinstance(stream, str) else set(stream)
    graphs = [graph, *(each for _, each in graph.get_subgraphs(recurse=True))]
    known = {node for each in graphs for node in getattr(each, "nodes", ())}
    if strange := sorted(nodes - known):
        raise UsageError(f"stream: {unknown_name('node', strange[0], known)}")
    return nodes


def _usual_input(graph: Graph) -> Callable[[Context], Any]:
    builder = getattr(graph, "builder", None)
    channels = builder.schemas[builder.input_schema] if builder else {}
    fields = {
        key: each.ValueType
        for key, each in channels.items()
        if isinstance(each, BaseChannel) and key != "__root__"
    }

    def make(ctx: Context) -> Any:
        if "messages" in fields:
            return {"messages": convert_to_messages(chat(ctx))}
        if not fields:
            return ctx.text if ctx.data is None else ctx.data
        given = {} if ctx.data is None else ctx.data
        if not isinstance(given, dict) or given.keys() - fields.keys():
            raise Rejected(f"The data must be an object with keys from: {', '.join(fields)}")
        free = [key for key, kind in fields.items() if kind in (str, str | None)]
        free = [key for key in free if key not in given]
        if not given and not free:
            raise Rejected(f"Send a data part with keys from: {', '.join(fields)}")
        return {free[0]: ctx.text, **given} if free and (ctx.text or not given) else given

    return make


def _usual_result(output: Any) -> Any:
    if not isinstance(output, dict):
        return output
    if output.get("structured_response") is not None:
        return output["structured_response"]
    if not output.get("messages"):
        return output
    (last,) = convert_to_messages(output["messages"][-1:])
    return None if last.type == "human" else str(last.text)


def _jsonable(part: Part) -> Part:
    return part if part.data is None else msgspec.structs.replace(part, data=as_json(part.data))


def langgraph_tools(only: Sequence[str] | None = None) -> list[BaseTool]:
    """Make LangChain tools that let a model use the other agents of the mesh.

    Args:
        only: The names of the agents that the model may find and call. By default it may use the
            whole mesh.

    Returns:
        The tools `find_agents` and `call_agent`. They work only in a graph that is served by
        `from_langgraph`.
    """
    return [_tool(each) for each in offered(only)]


def _tool(tool: MeshTool) -> BaseTool:
    def prepare(arguments: dict[str, Any]) -> tuple[GraphRun, Any]:
        if (run := current.get(None)) is None:
            raise UsageError(f"the tool {tool.name} works only in a graph served by from_langgraph")
        arguments = well_formed(arguments)
        identity = [get_config()["configurable"]["checkpoint_ns"], tool.name, arguments]
        return run, run.once(identity, lambda: use(run.ctx, tool, dumps(arguments).decode()))

    async def call(**arguments: Any) -> Any:
        run, work = prepare(arguments)
        return await run.log.on_loop(work)

    def call_from_thread(**arguments: Any) -> Any:
        run, work = prepare(arguments)
        return run.log.from_thread(work)

    return StructuredTool(
        name=tool.name,
        description=tool.description,
        args_schema=tool.schema,
        func=call_from_thread,
        coroutine=call,
    )
