"""Runs the examples that have no tests elsewhere, and checks that no example is left out."""

import ast
import re

import pytest

from moot import TaskState
from moot.testing import serve
from moot_cli import config, loader
from tests.support.model_server import Calls, ModelServer, results
from tests.support.services import ROOT


def load(path):
    return loader.from_python(path, ROOT)


def entry(path, name):
    return loader.from_config(config.read(ROOT / path), name)


@pytest.fixture
async def model(monkeypatch):
    async with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.delenv("OPENAI_API_BASE", raising=False)
        server.script += [
            Calls(("find_agents", {"query": "count words"})),
            Calls(("call_agent", {"agent": "word-count", "message": "one two"})),
        ]
        yield server


async def test_word_count():
    async with serve(load("examples/word_count.py")) as client:
        assert (await client.send("one two three")).text == "3 words"
        asked = await client.send("")
        assert asked.text == "Which text?"
        assert (await client.send("one two", task_id=asked.task_id)).text == "2 words"


async def test_command():
    async with serve(entry("examples/command/moot.toml", "sorter")) as client:
        assert (await client.send("b\na\nb")).text == "a\nb\n"
    async with serve(entry("examples/command/moot.toml", "bill-splitter")) as client:
        asked = await client.send("split 84.50")
        assert "in digits" in (await client.send("four", task_id=asked.task_id)).text
        reply = await client.send("4", task_id=asked.task_id)
        assert reply.text == "21.12 each, with 0.02 left over"
        assert reply.data == {"each": 2112, "left": 2}
        assert (await client.send("split 1,000")).state is TaskState.REJECTED


async def test_langgraph(model):
    model.script += ["It has two words.", "Two."]
    agents = load("examples/langgraph_agent.py"), load("examples/word_count.py")
    async with serve(*agents) as client:
        asked = await client.send("Describe: one two")
        assert asked.text.startswith("It has two words.")
        assert (await client.send("Shorter", task_id=asked.task_id)).text.startswith("Two.")
        assert (await client.send("ok", task_id=asked.task_id)).text == "Two."
    found, counted = results(model.requests[-1])
    assert "count_words" in found and counted == "2 words"


async def test_openai_agents(model):
    model.script += [Calls(("refund", {"order": "A-17"})), "Refunded."]
    async with serve(load("examples/openai_agent.py"), load("examples/word_count.py")) as client:
        asked = await client.send("Refund A-17")
        assert asked.state is TaskState.INPUT_REQUIRED and "A-17" in asked.text
        assert (await client.send("yes", task_id=asked.task_id)).text == "Refunded."
    assert results(model.requests[-1])[1:] == ["2 words", "Order A-17 is refunded."]


def left_out(root):
    """The files in examples/ that no test names, directly or through a file that a test names.

    A test names a file by its path, or a moot.toml by its folder; a data file's suffix may be
    left off. Comments count for nothing.
    """
    folder = root / "examples"
    files = {
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    }
    named = set()
    for test in (root / "tests").rglob("test_*.py"):
        words = _words(test)
        if any(word.partition("/")[0] == "examples" for word in words):
            named |= {word.removeprefix("examples/") for word in words}
    for pins in (root / "tests").rglob("requirements.txt"):
        named |= set(re.findall(r"^-r \S*examples/(\S+)", pins.read_text(), re.MULTILINE))

    def ways(path, start):
        name = path.relative_to(start).as_posix()
        is_code = path.suffix in (".py", ".toml")
        return {name, name.removesuffix("/moot.toml" if is_code else path.suffix)}

    reached = [path for path in files if named & ways(path, folder)]
    for source in reached:  # It grows as it is read.
        words = {word.partition(":")[0].removeprefix("./") for word in _words(source)}
        reached += [
            path
            for path in files - set(reached)
            if path.is_relative_to(source.parent) and words & ways(path, source.parent)
        ]
    return sorted(path.relative_to(folder).as_posix() for path in files - set(reached))


def _words(path):
    """The strings in a Python or TOML file, and the file of each module that it imports."""
    if path.suffix == ".toml":
        return set(re.findall(r'"([^"\n]*)"', re.sub(r"(?m)^\s*#.*", "", path.read_text())))
    words = set()
    for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
        match node:
            case ast.Constant(value=str(text)):
                words.add(text)
            case ast.ImportFrom(module=str(module)) | ast.alias(name=module):
                words.add(f"{module}.py")
    return words


def test_every_example_is_run_by_a_test():
    assert left_out(ROOT) == []


def test_an_example_without_a_test_is_noticed(tmp_path):
    layout = {
        "tests/test_some.py": 'run("examples/tried")  # and "examples/lone.py"',
        "examples/lone.py": "",
        "examples/tried/moot.toml": 'run = "used.py:agent"\n# run = "unused.py"',
        "examples/tried/used.py": "import imported",
        "examples/tried/imported.py": "",
        "examples/tried/unused.py": "",
    }
    for name, text in layout.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert left_out(tmp_path) == ["lone.py", "tried/unused.py"]
