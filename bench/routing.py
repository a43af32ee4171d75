"""Measures routing: accuracy on labelled queries, and cost as the mesh grows.

    python bench/routing.py FOLDER [--model NAME] [--no-cost]

FOLDER, or each folder in it, has a cards.json and a queries.jsonl. A query has `text`, and
the `agent` and `skill` that should get it, both null if none should.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from moot.match.embedder import load
from moot.match.index import Index, Match
from moot.protocol.cards.reader import read_texts
from moot.protocol.errors import UsageError
from moot.settings import Settings, read_text

NOTHING = Match("", "", 0.0, False)
SIZES = (100, 10_000)


def read_set(folder):
    cards = [read_texts(card)[0] for card in json.loads(read_text(folder / "cards.json"))]
    lines = read_text(folder / "queries.jsonl").split("\n")
    return cards, [json.loads(line) for line in lines if line.strip()]


def accuracy(embedder, cards, queries):
    """Percentages: right agent, right skill, in-scope kept, out-of-scope refused."""
    index = Index(embedder)
    for card in cards:
        index.put(card.name, card)
    best = [(q, next(iter(index.search(q["text"], limit=1)), NOTHING)) for q in queries]
    inside = [(query, match) for query, match in best if query["agent"]]
    outcomes = (
        [match.agent == query["agent"] for query, match in inside],
        [match[:2] == (query["agent"], query["skill"]) for query, match in inside],
        [match.confident for _, match in inside],
        [not match.confident for query, match in best if not query["agent"]],
    )
    return [f"{100 * statistics.mean(each):.1f}%" if each else "-" for each in outcomes]


def cost(embedder, cards, queries):
    """Milliseconds of CPU per search and per registration, in a small mesh and a large one.

    Each agent has one of the given skills, so that the small mesh is as cheap as it can be.
    """
    chance = random.Random(1)
    skills = [skill for card in cards for skill in card.skills]
    texts = [query["text"] for query in chance.choices(queries, k=300)]
    index, count, searches, puts = Index(embedder), 0, [], []

    def register(_):
        nonlocal count
        count += 1
        name = f"agent-{count}"
        index.put(
            name, replace(cards[0], name=name, description="", skills=[chance.choice(skills)])
        )

    if embedder:  # Fills the vector cache, so that both sizes time the index and not the model.
        Index(embedder).put("all", replace(cards[0], skills=skills))
    for size in SIZES:
        while count < size - 50:
            register(None)
        puts.append(timed(register, range(50)))
        searches.append(min(timed(index.search, texts) for _ in range(3)))
    ratio = searches[1] / searches[0]
    return [*(f"{each:.2f}" for each in searches), f"{ratio:.2f}", *(f"{p:.2f}" for p in puts)]


def timed(work, items):
    start = time.process_time()
    for item in items:
        work(item)
    return 1000 * (time.process_time() - start) / len(items)


def row(*cells):
    print("".join(f"{cell:<15}" for cell in cells).rstrip(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=Settings().search_model)
    parser.add_argument("--no-cost", action="store_true", help="measure accuracy only")
    options = parser.parse_args()
    found = sorted(options.folder.rglob("queries.jsonl"))
    if not found:
        parser.error(f"there is no queries.jsonl in {options.folder}")
    sets = {path.parent.name: read_set(path.parent) for path in found}
    with tempfile.TemporaryDirectory() as cache:
        methods = {"lexical": None}
        try:
            methods["semantic"] = load(options.model, Path(cache))
        except UsageError as error:
            print(f"Lexical ranking only: {error}", file=sys.stderr)
        row("data", "method", "agent", "skill", "kept", "refused")
        for name, labelled in sets.items():
            for method, embedder in methods.items():
                row(name, method, *accuracy(embedder, *labelled))
        if options.no_cost:
            return
        cards, queries = ([x for each in sets.values() for x in each[n]] for n in (0, 1))
        print()
        row("ms of CPU", *(f"search {n}" for n in SIZES), "ratio", *(f"put {n}" for n in SIZES))
        for method, embedder in methods.items():
            row(method, *cost(embedder, cards, queries))


if __name__ == "__main__":
    main()
