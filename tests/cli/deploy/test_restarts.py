"""The systemd units give up at a mistake, and never at what may pass."""

import re
import socket

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from moot.trust.invites import Invite
from moot.trust.keys import Key
from tests.cli.command import moot, url_of
from tests.support.services import ROOT

RUN = 'run = "a.py"'
AGENT = """
from moot import Agent
agent = Agent("a", "Answers.")
@agent.skill
async def answer(ctx):
    return "yes"
"""


def final_codes():
    units = (each.read_text() for each in (ROOT / "deploy/systemd").iterdir())
    [codes] = {re.search("RestartPreventExitStatus=(.*)", unit)[1] for unit in units}
    return set(map(int, codes.split()))


@pytest.mark.parametrize(
    ("entry", "code", "words", "is_final"),
    [
        (f"{RUN}\nprot = 1", AGENT, "unknown key", True),
        (RUN, "import absent", "ModuleNotFoundError", True),
        ('mcp = { command = "absent" }', "", "not found", True),
        (RUN, "import socket; socket.create_connection(('127.0.0.1', PORT))", "refused", False),
        ('mcp = { command = "false" }', "", "did not start", False),
        (f'{RUN}\nsettings.store = "postgresql://a@127.0.0.1:PORT/a"', AGENT, "the store", False),
        (
            f'{RUN}\nsettings = {{ join = "https://127.0.0.1:PORT", reconnect_timeout = 0.01 }}',
            AGENT,
            "cannot use the invite",
            False,
        ),
    ],
    ids=["key", "import", "command", "own server", "tool", "database", "gateway"],
)
def test_only_a_mistake_ends_the_restarts(tmp_path, entry, code, words, is_final):
    key = Key(ec.generate_private_key(ec.SECP256R1()))
    joining = ("--invite", Invite.of("a", key, key.jwk, "").text()) if "join" in entry else ()
    with socket.socket() as unheard:
        port = url_of(unheard).rpartition(":")[2]
        (tmp_path / "moot.toml").write_text(f"[agents.a]\n{entry}".replace("PORT", port))
        (tmp_path / "a.py").write_text(code.replace("PORT", port))
        done = moot(tmp_path, "serve", "moot.toml:a", "--port", "0", *joining)
    assert words in done.stderr
    assert (done.returncode in final_codes()) == is_final
