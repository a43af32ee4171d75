import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from moot.match.embedder import Embedder
from moot.match.index import Index, best_skill
from moot.match.lexical import Lexical
from moot.match.texts import Corrected
from moot.protocol.cards.reader import read_texts

MESH = json.loads((Path(__file__).parent / "small_mesh.json").read_bytes())
CARDS = [read_texts(card)[0] for card in MESH["cards"]]


def card(*descriptions):
    skills = [{"id": f"s{n}", "description": text} for n, text in enumerate(descriptions)]
    return read_texts({"skills": skills})[0]


def mesh(embedder=None):
    index = Index(embedder)
    for each in CARDS:
        index.put(each.name, each)
    return index


def crowd(index, size):
    """Adds agents that share many words with each other and with the queries."""
    chance = random.Random(1)
    topics = ["order", "city", "payment", "branch", "report", "music", "garden", "recipe", "poem"]
    for n in range(size):
        index.put(f"crowd-{n}", card(f"Show the {' '.join(chance.sample(topics, 2))}"))
    return index


@pytest.fixture(params=["lexical", "semantic"])
def index(request):
    index = mesh(request.getfixturevalue("embedder") if request.param == "semantic" else None)
    assert index.method == request.param
    return index


def test_a_small_mesh_takes_what_is_its_own_and_refuses_the_rest(index):
    groups = ["by_words", "by_meaning"] if index.method == "semantic" else ["by_words"]
    asked = [(skill, text) for g in groups for skill, texts in MESH[g].items() for text in texts]
    best = [(skill, index.search(text)[0]) for skill, text in asked]
    assert sum(match.skill == skill and match.confident for skill, match in best) >= 0.9 * len(best)
    taken = [text for text in MESH["out_of_scope"] if any(m.confident for m in index.search(text))]
    assert len(taken) <= 3, taken


def test_results_are_one_per_agent_best_first_and_allowed(index):
    found = index.search("show the git status and the invoice")
    assert len({match.agent for match in found}) == len(found) >= 2
    assert 1 >= found[0].score >= found[1].score >= found[-1].score > 0
    assert index.search("show the git status and the invoice", limit=1) == found[:1]
    [only] = index.search("git status", allow=lambda *which: which == ("git", "git_log"))
    assert only.skill == "git_log"
    assert index.search("git status", allow=lambda *_: False) == []


def test_a_crowd_hides_neither_the_best_match_nor_the_only_allowed_one(index):
    crowd(index, 1500)
    assert index.search("please refund the payment for my order")[0].skill == "refund"
    [only] = index.search("show a report", allow=lambda agent, _: agent == "git")
    assert only.agent == "git"
    assert len(index.search("show a report", limit=300)) == 300


def test_a_search_among_a_few_agents_looks_at_no_other():
    index, asked = crowd(Index(), 300), []
    index.put("poet", card("Show the poem"))
    found = index.search("show a poem", allow=lambda *row: not asked.append(row), among={"poet"})
    assert ([each.agent for each in found], asked) == (["poet"], [("poet", "s0")])


def test_one_agents_many_skills_do_not_push_other_agents_out():
    index = mesh()
    index.put("many", card(*["weather forecast"] * 300))
    assert [match.agent for match in index.search("weather forecast")][:2] == ["many", "weather"]


def test_removing_and_replacing_leave_no_trace(index):
    before = index.search("will it rain on my order?")
    crowd(index, 250)
    index.put("weather", card("Tells jokes."))
    assert index.search("tell jokes")[0].agent == "weather"
    for n in range(251):
        index.remove(f"crowd-{n}")
    index.put("weather", CARDS[2])
    assert index.search("will it rain on my order?") == before
    for each in CARDS:
        index.remove(each.name)
    assert index.search("will it rain on my order?") == []


def test_work_is_bounded_in_a_large_mesh(monkeypatch):
    index, added, scored = crowd(mesh(), 1500), [], []
    add, scores = Lexical.add, Lexical.scores
    monkeypatch.setattr(Lexical, "add", lambda *args: added.append(args) or add(*args))
    monkeypatch.setattr(Lexical, "scores", lambda *args: scored.extend(args[2]) or scores(*args))
    for _ in range(2):
        index.put("new", card("Show the zebra report"))
    assert index.search("show the zebra report")[0].agent == "new"
    assert len(added) == 1 and len(scored) < 100


@pytest.mark.parametrize("text", ["", " \n", "?!", "\x00", "\ud800", "zq" * 500_000], ids=len)
def test_odd_queries_match_nothing_surely(index, text):
    assert not any(match.confident for match in index.search(text))


@pytest.mark.parametrize(
    ("query", "skill"),
    [("CAFE RESERVE", "s0"), ("明天的天气怎么样", "s1"), ("переведи текст", "s2")],
)
def test_words_match_in_any_script(query, skill):
    skills = card("Réserver un café", "查询天气预报", "Перевод текста", "").skills
    assert best_skill(skills, query).skill == skill


def test_best_skill_falls_back_on_the_first():
    assert best_skill(CARDS[0].skills, "what is the difference?").skill == "git_diff"
    assert best_skill(CARDS[0].skills, "zzz")[1:] == ("git_log", 0, False)


def test_searching_while_agents_come_and_go():
    index = crowd(mesh(), 190)

    def work(n):
        index.put(f"guest-{n % 20}", card(f"Guest number {n}", "Show the garden"))
        index.remove(f"guest-{(n + 10) % 20}")
        return index.search("weather forecast")[0].agent

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(200))) == {"weather"}


def test_importing_the_index_does_not_import_numpy():
    code = "import sys, moot.match.index; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_correction_teaches_paraphrases_and_changes_no_other_result(index):
    others = [text for texts in MESH["by_words"].values() for text in texts]
    before = [index.search(text, limit=1) for text in others]
    index.correct(
        {
            Corrected("what is our sales forecast for next quarter?", "billing", "invoice"),
            Corrected("commit me to a gym membership"),
            Corrected("print the git log", "billing", "gone"),
        }
    )
    taught = index.search("show next quarter's sales forecast")[0]
    assert (taught.skill, taught.confident) == ("invoice", True)
    unfit = index.rank("I want to commit to a gym membership")
    assert unfit.refused and not any(match.confident for match in unfit.matches)
    assert [index.search(text, limit=1) for text in others] == before
    allowed = index.search("our sales forecast", allow=lambda agent, _: agent != "billing")
    assert allowed[0].agent == "weather"
    index.correct(set())
    assert index.search("show next quarter's sales forecast")[0].agent == "weather"


def test_a_request_of_one_common_word_can_be_corrected():
    index = mesh()
    index.correct({Corrected("Help!", "billing", "refund")})
    assert index.search("help")[0] == ("billing", "refund", 1, True)


def test_confidence_holds_for_a_model_whose_cosines_are_all_high(embedder):
    class Crowded:
        size, traits, has_prompts = embedder.size + 1, "crowded", False

        def vectors(self, texts, *, queries):
            return np.pad(embedder.stored(texts), ((0, 0), (0, 1)), constant_values=2)

    index = mesh(Embedder(Crowded(), None))
    own = [index.search(text)[0] for texts in MESH["by_words"].values() for text in texts]
    other = [match for text in MESH["out_of_scope"] for match in index.search(text, limit=1)]
    assert sum(match.confident for match in own) >= 0.9 * len(own)
    assert sum(match.confident for match in other) <= 3
