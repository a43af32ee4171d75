"""What a graph finds when it goes on after a question: its own answers, and its state unchanged."""

import asyncio
import json
import threading
import time
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import BaseModel

from moot import TaskState
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import from_langgraph
from moot_agents.adapters.langgraph import serializer
from tests.agents.adapters import format1_graph
from tests.store.test_format1 import insert, restore


class Box(TypedDict):
    value: Any


def chain(*nodes, state=Box):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__)


def agent_of(graph, **options):
    return from_langgraph(graph, "g", input=lambda ctx: {"value": None}, **options)


async def answer_each(agent):
    """Answer each question with its own text in lower case, and give the questions and the end."""
    asked = []
    async with serve(agent) as client:
        reply = await client.send("go")
        while reply.state is TaskState.INPUT_REQUIRED and len(asked) < 6:
            asked.append(reply.text)
            reply = await client.send(reply.text.lower(), task_id=reply.task_id)
    assert reply.state is TaskState.COMPLETED, reply.text
    return asked, reply


def delays():
    """Give a delay for each of A and B, so that they swap places in every run."""
    runs = Counter()

    def delay(name):
        runs[name] += 1
        return 0.05 * ((runs[name] + (name == "A")) % 2)

    return delay


def confirm(state):
    return {"value": interrupt(state["value"])}


@task
async def confirm_task(name):
    return interrupt(name)


SUBGRAPH = chain(confirm).compile()


@pytest.mark.parametrize("way", ["plain", "async", "subgraph", "task", "reworded"])
async def test_each_call_of_a_tool_node_gets_its_own_answer_and_runs_once(way):
    ran, delay = [], delays()

    def plain(name: str):
        time.sleep(delay(name))
        ran.append((name, interrupt(name)))

    async def other(name: str):
        await asyncio.sleep(delay(name))
        if way == "subgraph":
            answer = (await SUBGRAPH.ainvoke({"value": name}))["value"]
        elif way == "task":
            answer = await confirm_task(name)
        else:
            answer = interrupt(f"{name} {time.time()}" if way == "reworded" else name)[0]
        ran.append((name, answer))

    def plan(state):
        calls = [{"name": "pay", "args": {"name": name}, "id": name} for name in "AB"]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    pay = tool("pay", description="Pays.")(plain if way == "plain" else other)
    graph = chain(plan, ("tools", ToolNode([pay])), state=MessagesState)
    asked, _ = await answer_each(from_langgraph(graph, "g"))
    assert len(asked) == 2
    assert sorted(ran) == [("A", "a"), ("B", "b")]


@pytest.mark.parametrize("way", ["gather", "batch", "subgraph", "task"])
async def test_each_branch_that_a_node_starts_gets_its_own_answer(way):
    delay = delays()

    def plain(name):
        time.sleep(delay(name))
        return interrupt(name)

    async def branch(name):
        await asyncio.sleep(delay(name))
        if way == "subgraph":
            return (await SUBGRAPH.ainvoke({"value": name}))["value"]
        return await confirm_task(name) if way == "task" else interrupt(name)

    async def both(state):
        if way == "batch":
            return {"value": await RunnableLambda(plain).abatch(["A", "B"])}
        return {"value": await asyncio.gather(branch("A"), branch("B"))}

    asked, reply = await answer_each(agent_of(chain(both)))
    assert (sorted(asked), reply.data) == (["A", "B"], {"value": ["a", "b"]})


async def test_a_nodes_own_questions_may_be_reworded_and_are_not_asked_again_by_a_retry():
    failures = [ConnectionError()]

    def plain(state):
        return {"value": interrupt(f"A {time.time()}")[0]}

    async def retried(state):
        first = interrupt(f"B {time.time()}")[0]
        if failures:
            raise failures.pop()
        return {"value": state["value"] + first + interrupt("C")}

    policy = RetryPolicy(initial_interval=0, jitter=False)
    graph = chain(plain).add_node(retried, retry_policy=policy).add_edge("plain", "retried")
    asked, reply = await answer_each(agent_of(graph))
    assert (len(asked), reply.data) == (3, {"value": "abc"})


async def test_a_task_in_sequence_is_not_repeated_though_its_input_differs():
    ran = []

    @task
    def stamp(moment):
        ran.append(moment)

    async def node(state):
        await stamp(time.time())
        return {"value": interrupt("A")}

    asked, _ = await answer_each(agent_of(chain(node)))
    assert (asked, len(ran)) == (["A"], 1)


async def test_a_graph_with_a_thread_of_its_own_is_answered_by_its_node():
    apart, config = chain(confirm).compile(InMemorySaver()), {"configurable": {"thread_id": "own"}}

    def drive(state):
        apart.invoke({"value": "A"}, config)
        return apart.invoke(Command(resume="mine"), config)

    asked, reply = await answer_each(agent_of(chain(drive)))
    assert (asked, reply.data) == ([], {"value": "mine"})


class Reading(BaseModel):
    value: Any


class Plain:
    def __repr__(self):
        return f"Plain({vars(self)})"


async def test_state_is_unchanged_across_a_question():
    @dataclass
    class Local:
        pair: tuple

    plain = Plain()
    plain.size = (1, 2)
    values = [
        *(np.float64(1.5), np.float32(0.1), np.int64(3), np.bool_(True), np.datetime64("2026")),
        *(np.arange(4).reshape(2, 2), np.array([(1, 2.0)], "i4,f4"), np.array([None, "a"])),
        *((1, (2,)), {(1, 2): 3}, {1: "a"}, 2**70, 1j, Fraction(1, 3), range(3), "\ud83d"),
        *(Counter("aab"), OrderedDict(a=1), defaultdict(list), deque([1], maxlen=2)),
        datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Oslo")),
        *(Reading(value=Reading(value=(1,))), plain, Local((1, 2)), ValueError("kept")),
        *(threading.Lock(), lambda: 1, {"client": threading.Lock()}),
    ]
    names = [f"field{number}" for number in range(len(values))]
    seen = []

    def fill(state):
        return dict(zip(names, values, strict=True))

    def look(state):
        interrupt("Go on?")
        seen.extend(state[name] for name in names)

    graph = chain(fill, look, state=TypedDict("Wide", dict.fromkeys(names, Any)))
    _, reply = await answer_each(from_langgraph(graph, "g", input=lambda ctx: {}))
    assert [(type(each), repr(each)) for each in seen] == [(type(v), repr(v)) for v in values]
    assert seen[5].flags.writeable
    assert [reply.data[names[n]] for n in (0, 2, 3, 5)] == [1.5, 3, True, [[0, 1], [2, 3]]]
    assert not serializer._in_memory


async def test_another_process_finds_a_local_class_and_names_what_it_cannot_have():
    @dataclass
    class Order:
        count: int

    def fill(state):
        return {"value": Order(2) if not started else threading.Lock()}

    def look(state):
        interrupt("Go on?")
        return {"value": state["value"] == Order(2)}

    started = []
    async with serve(agent_of(chain(fill, look))) as client:
        for _ in range(2):
            started.append(await client.send("go"))
        serializer._in_memory.clear()
        serializer._local_classes.clear()
        order, lock = [await client.send("yes", task_id=each.task_id) for each in started]
    assert order.data == {"value": True}
    assert lock.state is TaskState.FAILED and "cannot pickle '_thread.lock'" in lock.text


async def test_tasks_that_format_1_left_waiting_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("ERA", "now")
    store = f"sqlite:///{tmp_path / 'store.db'}"
    await restore(store)
    sample = json.loads(Path(format1_graph.__file__).with_suffix(".json").read_text())
    for table, rows in sample["rows"].items():
        await insert(store, table, rows)
    answers = {"Next?": "next", "Pay A?": "no", "Pay B?": "yes"}
    expected = {
        "node": ("Next?", 5, ["then", "1", "next", "A: no", "B: yes", "now next next"]),
        "tools": ("Pay A?", 4, ["then", "1", "2", "A: no", "B: yes", "now next next"]),
        "subgraph": ("Next?", 1, ["then", "1", "2", "A: no", "B: yes", "then 3 next"]),
    }
    async with serve(format1_graph.agent, store=store) as client:
        for name, (question, questions, result) in expected.items():
            for _ in range(questions):
                reply = await client.send(answers[question], task_id=sample["tasks"][name])
                question = reply.text
            assert (reply.state, reply.data) == (TaskState.COMPLETED, result)
            assert reply.metadata[BUDGET]["tokens"] == 14


def test_a_serializer_that_restricts_classes_is_given_no_pickle():
    strict = JsonPlusSerializer(allowed_msgpack_modules=None)
    assert serializer.serializer_for("task", strict) is strict
