"""Mistakes in moot.toml are refused before anything starts, and the rest is taken as written."""

import json
import re
import tomllib

import pytest

from moot.protocol.errors import UsageError
from moot.protocol.extensions import AUCTION
from moot.testing import serve
from moot.trust.tokens import issue
from moot_agents import from_entry
from moot_agents.teams import auction
from moot_gateway import config
from moot_gateway.ingress.schedules import SCHEDULER
from tests.agents.teams.mesh import member, mesh_of, team
from tests.support.services import ROOT


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ('team = "pipline"', "unknown kind 'pipline'; did you mean 'pipeline'"),
        ("team = 3", "unknown kind '3'"),
        ('team = "lead"', "needs from 1 to 32 members"),
        ('team = "room"\nmembers = []', "needs from 1 to 32 members"),
        ('team = "lead"\nmembers = "a"', "members: expected"),
        ('team = "lead"\nmembers = [" "]', "name is empty"),
        ('team = "lead"\nmembers = [{role = "x"}]', "needs an `agent` or a `skill`"),
        ('team = "lead"\nmembers = ["a", "t"]', "contains itself"),
        ('team = "debate"\nmembers = ["a"]\njudge = "t"', "contains itself"),
        ('team = "pipeline"\nmembers = [{agent = "a", check = {skill = "t"}}]', "contains itself"),
        ('team = "lead"\nmembers = ["a"]\njudge = "b"', "unknown key 'judge'"),
        ('team = "lead"\nmembers = ["a"]\nrounds = 0', "rounds"),
        ('team = "room"\nmembers = ["a"]\ngate = "all"', "gate"),
        ('team = "pipeline"\nmembers = [{agent = "a", criteria = "x"}]', "needs a `check`"),
        ('team = "pipeline"\nmembers = [{agent = "a", schema = "no.json"}]', "cannot read"),
        ('team = "pipeline"\nmembers = [{agent = "a", schema = {type = "x"}}]', "[0].schema"),
    ],
)
def test_a_bad_team_is_refused(entry, complaint, tmp_path):
    with pytest.raises(UsageError) as refusal:
        from_entry("t", tomllib.loads(entry), tmp_path)
    assert str(refusal.value).startswith("agents.t")
    assert complaint in str(refusal.value)


NESTED = """
agents.a = {team = "lead", members = ["x", "b", "c"]}
agents.b = {team = "pipeline", members = [{agent = "x", check = "c"}]}
agents.c = {team = "debate", members = ["x"], judge = {skill = "%s"}}
"""


def test_teams_may_nest_but_not_in_a_ring():
    config.read(tomllib.loads(NESTED % "x"))
    with pytest.raises(UsageError, match=r"contains itself \(a → (b → )?c → a\)"):
        config.read(tomllib.loads(NESTED % "a"))


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("", "either cron"),
        ('cron = "* * * * *"\nidle = 5', "either cron"),
        ('cron = "61 * * * *"', "bad minute"),
        ('cron = "daily"', "wrong number of fields"),
        ('cron = "@dayly"', "did you mean '@daily'"),
        ('cron = "0 0 30 2 *"', "bad day-of-month"),
        ('cron = "@daily"\ntimezone = "Mars/Olympus"', "timezone"),
        ('cron = "@daily"\ntimezone = "../x"', "timezone"),
        ('cron = "@daily"\ntimezone = "Europe"', "timezone"),
        ("idle = 0", "idle"),
        ("idle = inf", "idle"),
        ("idel = 1", "did you mean 'idle'"),
    ],
)
def test_a_bad_schedule_is_refused(keys, complaint):
    with pytest.raises(UsageError, match=f"schedules.s: .*{complaint}"):
        config.read(tomllib.loads(f'[schedules.s]\nagent = "a"\nmessage = "m"\n{keys}'))


def test_a_misspelt_choice_is_answered_with_the_right_one():
    with pytest.raises(UsageError, match="unknown value 'refuze'; did you mean 'refuse'"):
        config.read({"router": {"unmatched": "refuze"}})


def test_a_schedule_without_a_name_is_refused():
    with pytest.raises(UsageError, match=r"\[schedules\.NAME\]"):
        config.read(tomllib.loads('[schedules]\nagent = "a"'))


async def test_an_unknown_receiver_is_warned_of_at_start(tmp_path, caplog):
    toml = """
    agents.greeter.run = "greeter.py"
    router.fallback = "greter"
    topics.t = ["greeter", "greter"]
    schedules.s = {agent = "greter", message = "m", cron = "@yearly"}
    """
    async with mesh_of(tmp_path, toml=toml):
        assert [line for line in caplog.messages if "unknown agent" in line] == [
            f"moot.toml: {where} waits for an unknown agent 'greter'; did you mean 'greeter'?"
            for where in ("router.fallback", "topics.t", "schedules.s")
        ]


async def test_a_skill_or_member_that_nobody_has_is_warned_of_at_start(tmp_path, caplog):
    toml = """
    agents.a.run = "a.py"
    agents.b.run = "b.py"
    agents.team.team = "lead"
    agents.team.members = ["a", "work", "wrk", {skill = "wrk"}, {agent = "a", skill = "wrk"}]
    topics.t = [{agent = "a", skill = "wrk"}, {agent = "b", skill = "rare"}]
    schedules.s = {agent = "a", skill = "wrk", message = "m", cron = "@yearly"}
    """
    agents = member("a"), team("lead", ["a"]), member("b", id="rare", listed=False)
    async with mesh_of(tmp_path, *agents, toml=toml):
        hint = "'wrk'; did you mean 'work'?"
        assert [line for line in caplog.messages if "moot.toml" in line] == [
            f"moot.toml: topics.t cannot reach a: unknown skill {hint}",
            f"moot.toml: schedules.s cannot reach a: unknown skill {hint}",
            f"moot.toml: agents.team cannot reach a: unknown skill {hint}",
            f"moot.toml: agents.team waits for an unknown agent or skill {hint}",
            f"moot.toml: agents.team waits for an unknown skill {hint}",
        ]


@pytest.mark.parametrize("line", ['t = "a"', 't.u = ["a"]', 't = ["a b"]', 't = [{skill = "s"}]'])
def test_a_bad_topic_is_refused(line):
    with pytest.raises(UsageError, match=r"topics\.t: "):
        config.read(tomllib.loads(f"[topics]\n{line}"))


async def test_a_card_file_s_skills_all_go_to_the_team(tmp_path):
    skill = {"id": "review", "name": "Review", "description": "Reviews.", "tags": ["text"]}
    card = tmp_path / "card.json"
    card.write_text(json.dumps({"name": "t", "description": "A team.", "skills": [skill]}))
    async with serve(team("pipeline", ["a"], card=str(card)), member("a")) as client:
        assert (await client.send("go", skill="review")).text == "a was here"


def test_the_kinds_take_only_public_names_from_moot():
    inner = re.compile(r"^\s*(from|import) moot\.(?!kit\b)", re.MULTILINE)
    files = (ROOT / "agents/moot_agents/teams").glob("*.py")
    assert [file.name for file in files if inner.search(file.read_text())] == []
    assert auction.AUCTION == AUCTION


def test_nobody_can_be_given_the_name_that_rooms_admit_for_schedules(tmp_path):
    with pytest.raises(UsageError, match="schedules"):
        issue(tmp_path, SCHEDULER.name, lifetime=60)
