"""Mistakes in moot.toml are refused before anything starts."""

import tomllib

import pytest

from moot.protocol.errors import UsageError
from moot_agents import from_entry
from moot_gateway import config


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


@pytest.mark.parametrize("line", ['t = "a"', 't.u = ["a"]', 't = ["a b"]', 't = [{skill = "s"}]'])
def test_a_bad_topic_is_refused(line):
    with pytest.raises(UsageError, match=r"topics\.t: "):
        config.read(tomllib.loads(f"[topics]\n{line}"))
