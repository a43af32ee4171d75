"""The supervisor, with real processes."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from tests.cli.command import background, is_gone, moot, refusal, until, up, url_of

FORKS = hasattr(os, "pidfd_open")
STUCK = '''
import subprocess, sys, time
from moot import Agent

agent = Agent("stuck", "Blocks its event loop.")
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])

@agent.skill()
async def block(ctx):
    """Block."""
    print("blocking")
    time.sleep(120)
'''


def greet(folder):
    return moot(folder, "send", "-a", "greeter", "say hello to Ada").stdout


def test_a_new_project_runs_survives_crashes_and_stops_cleanly(tmp_path):
    assert moot(tmp_path, "init").returncode == 0
    # The local commands must not depend on the proxy that a public URL names.
    with socket.socket() as unheard, up(tmp_path, MOOT_PUBLIC_URL=url_of(unheard)) as mesh:
        assert (tmp_path / ".moot" / ".gitignore").read_text() == "*\n"
        assert "already running" in refusal(moot(tmp_path, "up", "--port", "0"))

        before = mesh.status()
        for row in before.values():
            os.kill(row["pid"], signal.SIGKILL)
        mesh.wait_for("ended by signal 9; restarting", times=2)
        until(lambda: all(row["state"] == "up" for row in mesh.status().values()))
        for name, row in mesh.status().items():
            assert (row["url"], row["grpc"]) == (before[name]["url"], before[name]["grpc"])
            assert row["restarts"] == 1
        until(lambda: greet(tmp_path) == "Hello, Ada!\n")

        children = mesh.descendants()
        mesh.process.send_signal(signal.SIGINT)
        assert mesh.process.wait(60) == 0
        assert len(children) == 2 and all(map(is_gone, children))
        assert "Traceback" not in mesh.output
    assert "moot up" in refusal(moot(tmp_path, "status"), 3)


def test_nothing_outlives_a_killed_supervisor_even_if_it_is_stuck(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    (tmp_path / "moot.toml").write_text('[settings]\ngrace = 0\n[agents.stuck]\nrun = "stuck"\n')
    with up(tmp_path) as mesh:
        children = mesh.descendants()
        with background(tmp_path, "send", "-a", "stuck", "go"):
            mesh.wait_for("blocking")
        mesh.process.kill()
        assert len(children) == 3 + FORKS  # The fork server is one.
        until(lambda: all(map(is_gone, children)))
    assert "moot up" in refusal(moot(tmp_path, "status"), 3)


def test_reload_follows_imports_and_the_file_and_outlasts_mistakes(tmp_path):
    moot(tmp_path, "init")
    code, words, file = (tmp_path / name for name in ("greeter.py", "words.py", "moot.toml"))
    code.write_text("import words\n" + code.read_text().replace("Hello,", "{words.HELLO},"))
    words.write_text("HELLO = oops\n")
    with up(tmp_path, "--reload") as mesh:
        assert "words.py, line 1: NameError" in mesh.output
        gateway = mesh.status()["gateway"]["pid"]
        words.write_text('HELLO = "Ahoy"\n')
        until(lambda: greet(tmp_path) == "Ahoy, Ada!\n")

        renamed = file.read_text().replace("[agents.greeter]", "[agents.host]")
        file.write_text("[agents.greeter\n")
        mesh.wait_for("moot.toml, line 1")
        greeter = psutil.Process(mesh.status()["greeter"]["pid"])
        file.write_text(renamed)
        mesh.wait_for("starting host")
        assert is_gone(greeter)
        rows = mesh.status()
        assert (list(rows), rows["gateway"]["pid"]) == (["gateway", "host"], gateway)
        sent = moot(tmp_path, "send", "-a", "greeter", "Ada")
        assert sent.returncode == 3 and "greeter is not running; see `moot status`" in sent.stderr


def test_an_agent_that_cannot_load_stops_the_start(tmp_path):
    (tmp_path / "broken.py").write_text("import json\nimport absent_module\n")
    (tmp_path / "moot.toml").write_text('[agents.broken]\nrun = "broken.py"\n')
    line = refusal(moot(tmp_path, "up", "--port", "0", MOOT_LOG_LEVEL="warning"))
    assert "broken.py, line 2" in line and "absent_module" in line
    assert not list((tmp_path / ".moot" / "run").glob("*.json"))


def test_a_busy_port_gets_one_line(tmp_path):
    moot(tmp_path, "init")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        assert port in refusal(moot(tmp_path, "up", "--port", port))
        assert port in refusal(moot(tmp_path, "serve", "greeter.py", MOOT_PORT=port))


def test_the_demo_briefs_on_the_enclosing_repository_and_leaves_nothing(tmp_path):
    (tmp_path / "README.md").write_text("# Lantern\n\nThis project is a lamp for lighthouses.\n")
    (tmp_path / "random.py").write_text("raise SystemExit('a namesake of a module was run')\n")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Light the lamp"]):
        subprocess.run([*git, *step], check=True)
    (tmp_path / "src").mkdir()
    done = moot(tmp_path / "src", "demo")
    assert done.returncode == 0, done.stderr
    assert "Light the lamp" in done.stdout and "lighthouses" in done.stdout
    progress = "\n".join(line for line in done.stderr.splitlines() if line.startswith("·"))
    assert "git" in progress and "librarian" in progress
    assert {path.name for path in tmp_path.iterdir()} == {".git", "README.md", "random.py", "src"}
    assert not any((tmp_path / "src").iterdir())


SHOWS = '''
import os, random
from moot import Agent

agent = Agent("shows", "Tells what it was started with.")
if os.environ["PYTHONPATH"] == "lib":
    import elsewhere

@agent.skill
async def show(ctx):
    """Show."""
    return {"secret": os.environ.get("SECRET"), "random": random.random()}
'''


@pytest.mark.skipif(not FORKS, reason="this Python cannot watch forked agents")
def test_forked_agents_share_no_variables_and_outlast_the_fork_server(tmp_path):
    (tmp_path / "shows.py").write_text(SHOWS)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "elsewhere.py").touch()
    variables = {"first": 'SECRET = "one"', "second": "", "third": 'PYTHONPATH = "lib"'}
    entries = (f'[agents.{k}]\nrun = "shows.py"\nenv = {{{v}}}\n' for k, v in variables.items())
    (tmp_path / "moot.toml").write_text("".join(entries))

    def shown(name):
        return json.loads(moot(tmp_path, "send", "-a", name, "show").stdout)

    with up(tmp_path) as mesh:
        first, second, third = (psutil.Process(mesh.status()[name]["pid"]) for name in variables)
        server = first.parent()
        assert second.parent() == server and server.parent() == third.parent()
        server.kill()
        one, two = shown("first"), shown("second")
        assert (one["secret"], two["secret"]) == ("one", None) and one["random"] != two["random"]
        keys = [(tmp_path / ".moot" / "keys" / f"{name}.pem").read_text() for name in variables]
        assert len(set(keys)) == len(keys)
        assert mesh.status()["first"]["pid"] == first.pid
        first.kill()
        mesh.wait_for("restarting")
    assert is_gone(second) and is_gone(third)
