"""From a held task to its repair, at the command line."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.command import moot, refusal

SHOP = """
from moot import Agent, Context
agent = Agent("shop", version="{version}")

@agent.skill
async def buy(ctx: Context):
    charged = await ctx.step("{step}", str, {amount})
    return charged + " " + (await ctx.ask("Approve?")).text
"""


def write(folder, name, version="1", step="charge", amount=10):
    (folder / name).write_text(SHOP.format(version=version, step=step, amount=amount))


async def test_a_deploy_is_checked_and_its_held_task_is_resumed(services):
    folder = services.folder

    async def run(*arguments):
        return await asyncio.to_thread(moot, folder, *arguments, MOOT_STATE=str(services.state))

    write(folder, "shop.py")
    shop = await services.agent("shop.py")
    hint = (await run("send", "-a", "shop", "go")).stderr
    task, question = re.search(r"--task (\S+) --question (\S+)", hint).groups()
    write(folder, "shop.py", "2", amount=20)
    write(folder, "renamed.py", step="bill")
    checked, renamed, _ = await asyncio.gather(
        run("task", "check", "shop.py"),
        run("task", "check", "renamed.py", "-o", "json"),
        shop.stop(),
    )
    assert checked.returncode == 1 and "would be held at the step" in checked.stdout
    assert "Tasks of version 1: 1" in checked.stderr
    assert [each["outcome"] for each in json.loads(renamed.stdout)] == ["diverges"]

    await shop.start()
    answer = "send", "-a", "shop", "--task", task, "--question"
    stale = await run(*answer, "other", "yes")
    assert "earlier question" in refusal(stale, 1)
    held = await run(*answer, question, "yes")
    assert held.returncode == 9 and f"moot task resume {task}" in held.stderr
    status, doctor, listing = await asyncio.gather(
        run("status"), run("doctor"), run("task", "list", "--all", "--status", "held")
    )
    assert re.search(r"shop +1 +1 +1 held", status.stdout), status.stdout
    assert "1 task is held" in doctor.stdout and task in listing.stdout
    undecided = await run("task", "resume", "--all")
    assert undecided.returncode == 9 and "--use-record or --run-again" in undecided.stderr
    resumed = await run("task", "resume", task, "--use-record")
    assert (resumed.returncode, resumed.stdout) == (0, f"Task {task}: completed, under shop 2\n")
    assert (await run("task", "get", task, "-a", "shop")).stdout == "10 yes\n"


def test_a_check_leaves_a_store_of_format_1_as_it_is(tmp_path):
    sample = Path(__file__).parents[1] / "store" / "format1"
    with closing(sqlite3.connect(tmp_path / "old.db")) as store:
        store.executescript((sample / "sqlite.sql").read_text() + "; PRAGMA user_version = 1")
    before = (tmp_path / "old.db").read_bytes()
    done = moot(tmp_path, "task", "check", sample / "archivist.py", "--store", "sqlite:///old.db")
    assert done.returncode == 0 and "fits" in done.stdout, done.stderr
    assert (tmp_path / "old.db").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["resume"], "either"), (["cancel", "--all", "--user", ""], "empty")],
)
def test_a_selection_is_never_guessed(tmp_path, arguments, complaint):
    assert complaint in refusal(moot(tmp_path, "task", *arguments))
