"""The sample mesh's agents together, with their real MCP servers, on a folder that changes."""

import asyncio
import shutil
import subprocess
import tomllib
from contextlib import aclosing
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from moot import Agent, TaskState
from moot.testing import serve
from moot_agents import from_entry, sample
from moot_agents.sample import briefing, librarian
from tests.agents.sample.test_passage_index import FILES, write

SAMPLE = Path(sample.__file__).with_name("moot.toml")

front = Agent("front", "Passes a request on to the skill that its first word names.")


@front.skill
async def relay(ctx):
    skill, _, text = ctx.text.partition(" ")
    if skill == "skills":
        return [each.id for each in (await ctx.find(name=text))[0].card.skills]
    return await ctx.call(text, skill=skill)


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    root = tmp_path_factory.mktemp("kiln")
    git = from_entry("git", tomllib.loads(SAMPLE.read_text())["agents"]["git"], SAMPLE.parent)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        async with serve(front, briefing.agent, librarian.agent, git) as client:
            yield client, root


@pytest.fixture
def client(mesh):
    return mesh[0]


@pytest.fixture
def folder(mesh):
    for path in mesh[1].iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return mesh[1]


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True)


def sections(reply):
    assert reply.state is TaskState.COMPLETED, reply.text
    return dict(section.split("\n\n", 1) for section in reply.text.split("\n## ")[1:])


async def test_the_briefing_cites_the_documents_and_lists_the_commits(client, folder):
    write(folder, FILES)
    git(folder, "init")
    for subject in ("Light the kiln", "Keep <b> and *stars* in snake_case\n\nBecause."):
        git(folder, "commit", "--allow-empty", "-m", subject)
    reply = await client.send("brief Brief me, and focus on caching.")
    report = sections(reply)
    assert "Kiln bakes static sites" in report["What it is"]
    assert "`docs/cache.rst:4`" in report["On caching"]
    assert "`README.md:11-17`" in report["Getting started"]
    assert "`make check`" in report["Tests"]
    newest, oldest = report["Recent commits"].splitlines()
    assert "Keep &lt;b&gt; and *stars* in snake_case — test" in MarkdownIt().render(newest)
    assert "Light the kiln" in oldest
    assert "Missing" not in reply.text


async def test_an_empty_folder_gets_a_report_of_what_is_missing(client, folder):
    report = sections(await client.send("brief me"))
    assert "this folder has no documents" in report["What it is"]
    assert "**Missing:** this folder is not a git repository" in report["Recent commits"]


async def test_a_new_repository_gets_a_report_that_invents_nothing(client, folder):
    write(folder, {"README.md": "A kiln, to test glazes and start fires."})
    git(folder, "init")
    report = sections(await client.send("brief me"))
    assert "no commits yet" in report["Recent commits"]
    assert report["Tests"] == report["Getting started"] == "The documents do not say.\n"


async def test_the_librarian_answers_with_cited_passages(client, folder):
    write(folder, FILES)
    reply = await client.send("search_documents How are sites deployed?")
    assert reply.text.startswith("> Copy the site to a server.")
    assert "`docs/deploy.md:3`, Deploying" in reply.text
    assert reply.parts[0].metadata["passages"][0]["first_line"] == 3
    assert "do not mention" in (await client.send("search_documents giraffes")).text


async def test_git_offers_only_tools_that_read(client):
    skills = (await client.send("skills git")).data
    reading = ["branch", "diff", "diff_staged", "diff_unstaged", "log", "show", "status"]
    assert sorted(skills) == [f"git_{name}" for name in reading]


async def test_the_briefing_tells_whom_it_called_and_who_is_down():
    historian = Agent("historian", "Stands in for git.")

    @historian.skill
    async def git_log(ctx):
        return "Nothing happened."

    async with serve(briefing.agent, historian) as client:
        events = [event async for event in client.stream("Brief me")]
        report = sections(await client.send("Brief me"))
    said = [each.status.message.text for each in events if each.status and each.status.message]
    assert "Found historian by its skill git_log; calling it for the recent commits" in said
    assert report["Recent commits"] == "Nothing happened.\n"
    assert report["Tests"] == "**Missing:** no running agent has the skill search_documents.\n"


async def test_the_briefing_calls_in_parallel_and_streams_past_an_agent_that_hangs(monkeypatch):
    monkeypatch.setattr(briefing, "CALL_TIMEOUT", 3600)
    slow, asked = Agent("slow", "Stands in for both."), asyncio.Event()

    @slow.skill
    async def describe_project(ctx):
        await asked.wait()
        return "A kiln."

    @slow.skill
    async def git_log(ctx):
        asked.set()
        await asyncio.Event().wait()

    async with serve(briefing.agent, slow) as client:
        async with aclosing(client.stream("Brief me")) as events:
            async for event in events:
                if event.artifact_update and "A kiln." in event.artifact_update.artifact.text:
                    break
            else:
                pytest.fail("the first section never came")
        monkeypatch.setattr(briefing, "CALL_TIMEOUT", 0.2)
        report = sections(await client.send("Brief me"))
    assert report["Recent commits"] == "**Missing:** slow did not finish within 0.2 s.\n"
