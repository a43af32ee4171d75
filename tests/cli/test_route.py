import io
import json
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from moot_cli.commands import route
from tests.cli.command import moot, refusal

MESH = Path(__file__).parents[1] / "match" / "small_mesh.json"


def test_each_line_gets_one_result(tmp_path):
    lines = ["\ufeffwill it snow?\r", "", "zzz", "x" * 50_000, "a refund\u2028please"]
    done = moot(tmp_path, "route", "--cards", MESH, "-o", "jsonl", stdin="\n".join(lines))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert all(list(each) == ["agent", "skill", "score", "confident"] for each in results)
    assert [(each["skill"], each["confident"]) for each in results] == [
        ("forecast", True),
        (None, False),
        ("git_log", False),
        (None, False),
        ("refund", True),
    ]
    assert "lexical ranking" in done.stderr and "line 4 is over 4096" in done.stderr
    assert not list(tmp_path.iterdir())


def test_check_finds_overlaps_and_missing_examples(tmp_path):
    skill = {"id": "rain", "description": "Forecasts the weather.", "examples": ["will it rain?"]}
    (tmp_path / "rival.json").write_text(json.dumps({"name": "rival", "skills": [skill]}))
    done = moot(tmp_path, "route", "--check", "--cards", MESH, "--cards", ".", "-o", "json")
    overlap, *bare = json.loads(done.stdout)
    assert {overlap["skill"], overlap["other_skill"]} == {"rain", "forecast"}
    assert {(each["problem"], each["agent"]) for each in bare} == {("no-examples", "git")}


def test_a_bad_card_is_named(tmp_path):
    (tmp_path / "cards.json").write_text('[{"name": "a"}, 7]')
    assert "cards.json, card 2" in refusal(moot(tmp_path, "route", "--cards", "cards.json"), 4)


def test_words_take_over_when_the_download_fails(tmp_path):
    pytest.importorskip("onnxruntime")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": "hub"}
        arguments = ("route", "--cards", MESH, "--search-model", "owner/model")
        done = moot(tmp_path, *arguments, stdin="git status", **hub)
    assert done.stdout.startswith("git/git_status")
    assert "cannot download the search model" in done.stderr


@pytest.mark.parametrize(
    "raw",
    [
        "will it snow?\r\na refund\r\n".encode("utf-16"),
        "\ufeffwill it snow?\na refund".encode("utf-16-be"),
        "will it snow?\r\na refund\r\n".encode("utf-8-sig"),
        b"will it snow?\na refund",
        b"will it snow?\ra refund\r",
    ],
)
def test_a_byte_order_mark_or_a_line_end_costs_no_line(raw, monkeypatch):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BufferedReader(io.BytesIO(raw))))
    assert list(route._lines(100)) == ["will it snow?", "a refund"]


def test_the_model_is_the_one_in_moot_toml(tmp_path):
    (tmp_path / "moot.toml").write_text('[settings]\nsearch_model = "absent"\n')
    done = moot(tmp_path, "route", "--cards", MESH, stdin="rain", MOOT_SEARCH_MODEL="")
    assert "the search model absent is neither" in done.stderr
