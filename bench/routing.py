"""Measures routing: accuracy on labelled queries, what corrections teach, and cost as a mesh grows.

    python bench/routing.py FOLDER [--model NAME]... [--held-out] [--cache DIR] [--no-cost]

FOLDER, or each folder in it, has a cards.json and a queries.jsonl. A query has `text`, and the
`agent` and `skill` that should get it, both null if none should. It may have a `language`.

Moot was tuned on the queries whose text has an even CRC-32. --held-out leaves those out.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path

from msgspec.structs import replace

from moot.match.embedder import OFF, load
from moot.match.index import Index, Match
from moot.match.texts import Corrected
from moot.protocol.cards.reader import read_texts
from moot.protocol.errors import UsageError
from moot.settings import Settings, read_text

NOTHING = Match("", "", 0.0, False)
SIZES = (100, 10_000)


class Remembering:
    """Keeps the vectors of queries too, which are no user's here."""

    def __init__(self, embedder):
        self.stored = self.vectors = embedder.stored

    def embed(self, text):
        return self.stored([text], queries=True)[0]


def read_set(folder, held_out):
    cards = [read_texts(card)[0] for card in json.loads(read_text(folder / "cards.json"))]
    lines = read_text(folder / "queries.jsonl").split("\n")
    queries = [json.loads(line) for line in lines if line.strip()]
    return cards, [q for q in queries if not held_out or zlib.crc32(q["text"].encode()) % 2]


def answers(index, queries):
    return [(query, next(iter(index.search(query["text"], limit=1)), NOTHING)) for query in queries]


def is_right(query, match):
    return match[:2] == (query["agent"], query["skill"]) if query["agent"] else not match.confident


def percentages(*outcomes):
    return [f"{100 * statistics.mean(each):.1f}%" if each else "-" for each in outcomes]


def accuracy(best):
    """Percentages: right agent, right skill, in-scope kept, out-of-scope refused."""
    inside = [(query, match) for query, match in best if query["agent"]]
    return percentages(
        [match.agent == query["agent"] for query, match in inside],
        [is_right(query, match) for query, match in inside],
        [match.confident for _, match in inside],
        [is_right(query, match) for query, match in best if not query["agent"]],
    )


def by_language(best):
    """The answers in English, in all other languages together, and in each of those."""
    groups = {"en": [], "not en": []}
    for query, match in sorted(best, key=lambda pair: pair[0].get("language", "en")):
        language = query.get("language", "en")
        for name in [language] if language == "en" else ["not en", language]:
            groups.setdefault(name, []).append((query, match))
    return {name: group for name, group in groups.items() if group}


def learning(index, best):
    """Corrects the mistakes among every other query, and says what that does for the rest."""
    wrong = [query for query, match in best[::2] if not is_right(query, match)]
    index.correct({Corrected(q["text"], q["agent"] or "", q["skill"] or "") for q in wrong})
    before = [is_right(*pair) for pair in best[1::2]]
    after = [is_right(*pair) for pair in answers(index, [query for query, _ in best[1::2]])]
    own, mended, spoiled = percentages(
        [is_right(*pair) for pair in answers(index, wrong)],
        [now for was, now in zip(before, after, strict=True) if not was],
        [not now for was, now in zip(before, after, strict=True) if was],
    )
    return (
        f"  {len(wrong)} corrections put {own} of those requests right; of the other half, "
        f"they mend {mended} of the wrong and spoil {spoiled} of the right"
    )


def measure(name, embedder, cards, queries):
    index = Index(embedder and Remembering(embedder))
    index.put_all({card.name: card for card in cards})
    best = answers(index, queries)
    for language, group in by_language(best).items():
        row(name, language, len(group), *accuracy(group))
    print(learning(index, best))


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
    parser.add_argument("--model", action="append", help="a search_model; repeatable")
    parser.add_argument("--held-out", action="store_true", help="leave out the tuning queries")
    parser.add_argument("--cache", type=Path, help="a folder that keeps vectors between runs")
    parser.add_argument("--no-cost", action="store_true", help="measure accuracy only")
    options = parser.parse_args()
    found = sorted(options.folder.rglob("queries.jsonl"))
    if not found:
        parser.error(f"there is no queries.jsonl in {options.folder}")
    sets = {path.parent.name: read_set(path.parent, options.held_out) for path in found}
    cards, queries = ([x for each in sets.values() for x in each[n]] for n in (0, 1))
    with tempfile.TemporaryDirectory() as temporary:
        for model in options.model or [OFF, Settings().search_model]:
            try:
                embedder = None if model == OFF else load(model, options.cache or Path(temporary))
            except UsageError as error:
                sys.exit(str(error))
            print(f"\nsearch_model = {model}")
            row("data", "language", "queries", "agent", "skill", "kept", "refused")
            for name, labelled in sets.items():
                measure(name, embedder, *labelled)
            if not options.no_cost:
                searches, puts = ([f"{work} {n}" for n in SIZES] for work in ("search", "put"))
                row("", *searches, "ratio", *puts)
                row("ms of CPU", *cost(embedder, cards, queries))


if __name__ == "__main__":
    main()
