"""Measures `ctx.memory`: how much it recalls, and how long it takes as memories grow.

    python bench/recall.py FILE [--model NAME] [--store URL] [--no-cost]

Each line of FILE is a conversation. Its `turns` have `id`, `session`, `when` (as in "1:56 pm on
8 May, 2023") and `text`. Its `questions` have `text`, and the ids of their `evidence` turns.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from moot import Agent, Context, TaskState
from moot.memory.vectors import pack
from moot.settings import Settings, read_text
from moot.store.memories import Memory
from moot.testing import serve

SIZES = (10_000, 100_000)
agent = Agent("recall", "Measures memory.")


@agent.skill
async def add(ctx: Context, turns: list[dict]):
    """Add the turns, and give each one's id."""
    return [
        await ctx.memory.add(turn["text"], when=time_of(turn), source=turn["session"])
        for turn in turns
    ]


@agent.skill
async def search(ctx: Context, texts: list[str]):
    """Give the ids that each search finds, and the seconds that it takes."""
    found, seconds = [], []
    for text in texts:
        start = time.perf_counter()
        found.append([each.id for each in await ctx.memory.search(text, limit=10)])
        seconds.append(time.perf_counter() - start)
    return {"found": found, "seconds": seconds}


def time_of(turn):
    return datetime.strptime(turn["when"], "%I:%M %p on %d %B, %Y").replace(tzinfo=UTC)


async def call(client, skill, **arguments):
    reply = await client.send(arguments, skill=skill)
    assert reply.state is TaskState.COMPLETED, reply.text
    return reply.data


async def recall(client, conversation):
    """For each question, the share of its evidence that is in the top 10."""
    turns, questions = conversation["turns"], conversation["questions"]
    ids = await call(client, "add", turns=turns)
    names = dict(zip(ids, (turn["id"] for turn in turns), strict=True))
    results = await call(client, "search", texts=[each["text"] for each in questions])
    return [
        statistics.mean(turn in map(names.get, found) for turn in set(question["evidence"]))
        for question, found in zip(questions, results["found"], strict=True)
    ]


async def fill(client, user, turns, size):
    """Store memories that each join two turns. Their vectors are the sums of the turns' own."""
    runtime, chance = client._mesh.workers[agent.name].runtime, random.Random(size)
    stored = runtime.memories.stored(user=user)
    embedding = runtime.memories.get(stored).embedding
    for first in range(0, size, 1000):
        statements = []
        for number in range(first, first + 1000):
            pair = chance.sample(turns, 2)
            text = " ".join(turn["text"] for turn in pair)
            memory = Memory(f"{number:020}", text, time_of(pair[0]), str(number // 20), 1, "")
            for turn in pair:
                turn["vector"] = turn.get("vector") or await embedding.embed(turn["text"])
            vector = pair[0]["vector"] and pack(
                sum(np.frombuffer(each["vector"].packed, np.int8) / 127 for each in pair)
            )
            statements += stored.add(memory, embedding.identity, vector)
        await runtime.database.write(*statements)


async def cost(client, conversations):
    turns = [turn for each in conversations for turn in each["turns"]]
    texts = [question["text"] for each in conversations for question in each["questions"]][::4]
    for size in SIZES:
        user = client.as_user(f"user-{size}")
        await fill(client, f"user-{size}", [dict(turn) for turn in turns[:1000]], size)
        first, *seconds = (await call(user, "search", texts=texts))["seconds"]
        start = time.perf_counter()
        await call(user, "add", turns=turns[:200])
        print(
            f"{size:,} memories: a search takes {statistics.median(seconds) * 1e3:.1f} ms "
            f"(95% within {statistics.quantiles(seconds, n=20)[-1] * 1e3:.1f} ms), an add "
            f"{(time.perf_counter() - start) / 200 * 1e3:.1f} ms, and the first use {first:.1f} s"
        )


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=Settings().memory_model)
    parser.add_argument("--store", default="", help="an empty database; by default, SQLite")
    parser.add_argument("--no-cost", action="store_true")
    options = parser.parse_args()
    lines = read_text(options.file).split("\n")
    conversations = [json.loads(line) for line in lines if line.strip()]
    settings = {"search_model": options.model, "store": options.store}
    async with serve(agent, replay=False, **settings) as client:
        everything = []
        for number, conversation in enumerate(conversations, 1):
            shares = await recall(client.as_user(f"user{number}"), conversation)
            everything += shares
            print(f"conversation {number}: {statistics.mean(shares):.1%}")
        print(f"all: {statistics.mean(everything):.1%} of {len(everything)} questions")
        if not options.no_cost:
            await cost(client, conversations)


if __name__ == "__main__":
    asyncio.run(main())
