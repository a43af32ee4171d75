"""`moot logs`, and what `moot up --reload` watches."""

import pytest

from moot_cli import config
from moot_cli.commands.logs import logs
from moot_cli.supervisor import log_file, reload


@pytest.mark.parametrize("written", ["words.py", "words/__init__.py", "parts/extra.py"])
def test_a_module_is_watched_from_before_it_exists(tmp_path, written):
    (tmp_path / "moot.toml").write_text('[agents.greeter]\nrun = "greeter.py"\n')
    (tmp_path / "greeter.py").write_text("import json, words\nfrom parts import extra\n")
    file, module = config.read(tmp_path / "moot.toml"), tmp_path / written
    stamps = reload._stamps(reload.sources(file, "greeter"))
    (tmp_path / "notes.txt").write_text("The agent's own output")
    assert reload._changed(stamps) is None

    module.parent.mkdir(exist_ok=True)
    module.touch()
    assert reload._changed(stamps)

    stamps = reload._stamps(reload.sources(file, "greeter"))
    (module.parent / "__pycache__").mkdir()
    assert reload._changed(stamps) is None
    module.write_text("HELLO = 'Ahoy'\n")
    assert reload._changed(stamps) == module


@pytest.fixture
def state(tmp_path):
    log = log_file.LogFile(tmp_path, 0, echo=False)
    log.add("greeter", {"message": "hello", "task": "a"})
    log.add("a-service-with-a-long-name", {"message": "other"})
    log.close()
    return tmp_path


def test_lines_are_padded_only_to_the_names_shown(state, capsys):
    logs(task="a", state=state)
    assert capsys.readouterr().out.endswith(" greeter | hello  task=a\n")


def test_following_a_misspelt_name_says_so(state, capsys, monkeypatch):
    read = log_file.read
    monkeypatch.setattr(log_file, "read", lambda state, follow: read(state, follow=False))
    logs(["greter"], follow=True, state=state)
    assert "did you mean 'greeter'" in capsys.readouterr().err
