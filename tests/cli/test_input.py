"""What a user writes: moot.toml, agent files and the command line."""

import subprocess
import sys
from pathlib import Path

import pytest

from moot._utils.state_folder import prepare
from moot.protocol.errors import UsageError
from moot_cli import config, loader
from moot_cli.commands.init import init
from moot_cli.main import COMMANDS, build
from moot_cli.supervisor import plan
from tests.cli.command import moot, refusal

AGENT = 'from moot import Agent\nagent = Agent("one", "The first.")\n'
ENTRY = '[agents.a]\nrun = "a.py"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a.py").write_text(AGENT)
    yield tmp_path
    for name in ("a", "b"):
        sys.modules.pop(name, None)


def write(text, **how):
    Path("moot.toml").write_text(text, **how)
    return Path("moot.toml")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[agents.a]\n\nrun = a.py\n", "line 3: .*quotes"),
        ("[agents.a]\nrun = “a.py”\n", "line 2: .*straight quotes"),
        ('[agents.a]\nrun = "a.py', "line 2"),
        ('[agent.a]\nrun = "a.py"\n', "did you mean 'agents'"),
        ('[agents.a]\nrnu = "a.py"\n', "did you mean 'run'"),
        ('[agents]\na = "a.py"\n', "must be a table"),
        ('[agents.a]\nrun = "b.py"\n', "agents.a: there is no file .*b.py"),
        ('[agents.a]\nrun = "absent"\n', "no module 'absent'"),
        (ENTRY + "prot = 1\n", "did you mean 'port'"),
        (ENTRY + "port = 70000\n", "port: .*65535"),
        (ENTRY + 'port = "80"\n', "port: expected a whole number with no quotes"),
        (ENTRY + '[settings]\ngrace = "5m"\n', "grace: .*times are in seconds"),
        (ENTRY + "env = { N = 1 }\n", "env.*expected `str`"),
        (ENTRY + "settings = { max_runing = 1 }\n", "did you mean 'max_running'"),
        (ENTRY + "port = 9\n[settings]\nport = 9\n", "port 9 is gateway's too"),
        (ENTRY + '[settings]\nstate = "x"\n', "--state"),
        (ENTRY + ENTRY.replace(".a]", ".A]"), "only in case"),
        (ENTRY.replace(".a]", ".gateway]"), "the gateway's"),
        (ENTRY.replace(".a]", '."../a"]'), "a name is"),
        ("", "no agents"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_anything_starts(text, advice):
    with pytest.raises(UsageError, match=f"^moot.toml.*{advice}") as caught:
        plan.make(write(text, encoding="utf-8"), Path(".moot"))
    assert str(caught.value).count("moot.toml") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(encoding):
    text = ENTRY + 'env.NOTE = """é\nb"""\n'
    entry = config.read(write(text, encoding=encoding, newline="\r\n")).entry("a")
    assert (entry.kind, entry.process.env) == ({"run": "a.py"}, {"NOTE": "é\nb"})


def test_flags_beat_variables_beat_the_entry_beats_the_shared_settings(monkeypatch):
    shared = "[settings]\nport = 9\nmax_calls = 1\nmax_depth = 1\nlease = 1\ngrace = 1\n"
    file = config.read(write(shared + ENTRY + "settings = {max_depth = 2, lease = 2, grace = 2}"))
    monkeypatch.setenv("MOOT_LEASE", "3")
    monkeypatch.setenv("MOOT_GRACE", "3")
    own = config.load_settings(file.settings_of("a"), grace=4)
    assert (own.max_calls, own.max_depth, own.lease, own.grace, own.port) == (1, 2, 3, 4, None)
    assert config.load_settings(file.settings_of("gateway")).port == 9


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("x = 1\ndef f(:\n", "b.py, line 2: SyntaxError"),
        ("import json\n\njson.loads('{')\n", "b.py, line 3: JSONDecodeError"),
        ("import sys\nsys.exit(0)\n", "b.py, line 2: it exits when imported"),
        ("x = 1\n", "b.py has no agent"),
        (AGENT.replace("agent =", "x =") + 'y = Agent("y", "Y.")', "pick one, as in b.py:x"),
    ],
)
def test_an_agent_that_fails_to_load_is_explained(code, advice):
    Path("b.py").write_text(code)
    with pytest.raises(UsageError, match=advice):
        loader.from_python("b.py", Path())


@pytest.mark.parametrize(
    ("target", "name"), [("b.py", "one"), ("b.py:other", "two"), ("b", "one"), ("b:other", "two")]
)
def test_an_agent_is_found_by_file_or_module_and_variable(target, name):
    Path("b.py").write_text('from a import Agent, agent\nother = Agent("two", "The second.")\n')
    assert loader.from_python(target, Path()).name == name


def test_a_file_named_like_a_module_does_not_replace_it():
    Path("email.py").write_text("import email.utils\n" + AGENT)
    assert loader.from_python("email.py", Path()).name == "one"


def test_a_folder_with_other_files_is_not_hidden_from_git(folder):
    prepare(folder)
    assert not (folder / ".gitignore").exists()


def test_the_sample_reads_the_nearest_readme_and_git_the_top(folder, monkeypatch):
    (folder / ".git").write_text("gitdir: elsewhere")
    (folder / "part" / "src").mkdir(parents=True)
    (folder / "part" / "readme.rst").touch()
    monkeypatch.chdir(folder / "part" / "src")
    agents = plan.make(plan.SAMPLE, folder / "state").agents
    assert (agents["librarian"].cwd, agents["git"].cwd) == (folder / "part", folder)


def test_init_overwrites_nothing(folder):
    (folder / "greeter.py").write_text("mine")
    assert "greeter.py already exists" in refusal(moot(folder, "init"))
    assert (folder / "greeter.py").read_text() == "mine"
    assert not (folder / "moot.toml").exists()


def test_init_names_no_model_that_cannot_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("moot.match.embedder.find_spec", lambda name: None)
    init(tmp_path)
    said = capsys.readouterr().out
    assert "routed by their words" in said and ".[search]" in said and "mpnet" not in said


def test_a_mistake_on_the_command_line_gets_one_line(folder):
    assert "Did you mean 'status'" in refusal(moot(folder, "statsu"))
    assert "MOOT_EXPIRES" in refusal(moot(folder, "token", "reader", MOOT_EXPIRES="soon"))
    assert "absent.toml" in refusal(moot(folder, "up", "absent.toml"))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (["audit", "-a", ""], "--agent"),
        (["usage", "--agent="], "--agent"),
        (["task", "cancel", "--all", "--words", " "], "--words"),
        (["task", "resume", ""], "ID"),
        (["erase", "ann", "--gateway", ""], "--gateway"),
        (["token", "ann", "--state", ""], "--state"),
        (["token", "ann", "--scope", "a", "--scope", ""], "--scope"),
    ],
)
def test_an_unset_shell_variable_is_refused(folder, line, name):
    said = refusal(moot(folder, *line))
    assert name in said and "it is empty" in said


def test_a_message_or_a_moot_variable_may_be_empty(folder):
    done = moot(folder, "send", "", "--data", "{}", MOOT_AGENT="")
    assert "no mesh is running" in refusal(done, 3)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_state_and_is_documented(name):
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "cli.md").read_text()
    assert f"`moot {name}" in manual
    command = build(name).commands[name]
    for each in getattr(command, "commands", {name: command}).values():
        assert "MOOT_STATE" in [option.envvar for option in each.params]


def test_help_imports_none_of_the_library():
    command = [sys.executable, "-X", "importtime", "-m", "moot_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "Commands:" in done.stdout
    assert not imported & {"moot", "rich", "asyncio", "msgspec"}
