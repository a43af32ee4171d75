"""An agent that nothing can connect to, and that gets out only through an HTTP proxy."""

import json
import re
import subprocess

import pytest

from tests.cli.command import until
from tests.cli.deploy.hosts import BASE, Network, tool
from tests.support.services import ROOT

pytestmark = pytest.mark.interop

GATEWAY = "https://hub:8710"
FIREWALL = """
table inet wall {
    chain input {
        type filter hook input priority 0; policy drop;
        ct state established accept
    }
    chain output {
        type filter hook output priority 0; policy drop;
        ip daddr %s accept
    }
}
"""
COUNTER = '''
import asyncio
from pathlib import Path

from moot import Agent, Context

agent = Agent("counter", "Counts.")


@agent.skill
async def count(ctx: Context):
    """Count to 30, and stop at each ten until a file says to go on."""
    with Path("runs").open("a") as runs:
        runs.write("run\\n")
    for number in range(30):
        while number >= 10 and not Path(f"go{number // 10}").exists():
            await asyncio.sleep(0.02)
        await ctx.write(f"{number} ")
'''


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as made:
        yield made.open()


def hosts(network, *names):
    made = [network.host(name, name) for name in names]
    for host in made:
        host.env = {"MOOT_STATE": str(network.folder / host.address), "MOOT_KEEP_ALIVE": "1"}
    return made


def start_proxy(proxy, folder):
    config = folder / "tinyproxy.conf"
    config.write_text("Port 3128\nConnectPort 8710\nBasicAuth laptop secret\n")
    proxy.start(tool("tinyproxy"), "-d", "-c", config)
    until(lambda: ":3128" in proxy.run("ss", "-ltn"))


def test_a_streamed_task_outlasts_two_cuts_behind_a_firewall(network, tmp_path):
    hub, twin, proxy, laptop = hosts(network, "hub", "twin", "proxy", "laptop")
    (tmp_path / "counter.py").write_text(COUNTER)
    laptop.run(tool("nft"), "-f", "-", stdin=FIREWALL % proxy.address)
    laptop.env["HTTPS_PROXY"] = "http://laptop:secret@proxy:3128"
    start_proxy(proxy, tmp_path)
    twin.env = hub.env  # They are replicas. The link goes to one, and the caller to the other.
    for replica in (hub, twin):
        replica.start("moot", "gateway", "--host", "0.0.0.0", "--mtls").wait_for("is listening")
        if replica is hub:
            invite = hub.run("moot", "invite", "counter")
    serve = ("moot", "serve", "counter.py", "--join", GATEWAY, "--invite", invite, "--outbound")
    laptop.start(*serve).wait_for("registered with")
    assert laptop.run("ss", "-Hltun") == ""
    until(lambda: "counter" in twin.run("moot", "agents"))

    heard = tmp_path / "heard"
    with heard.open("wb") as out:
        send = twin._enter(["moot", "send", "-a", "counter", "go"])
        caller = network.own(send, env=BASE | twin.env, stdout=out, stderr=subprocess.PIPE)
    until(lambda: "9" in heard.read_text())

    proxy.process.kill()  # Both ends are told of this cut.
    laptop.wait_for("lost the link")
    (tmp_path / "go1").touch()
    start_proxy(proxy, tmp_path)
    until(lambda: "19" in heard.read_text())

    proxy.plug(False)  # Neither is told of this one.
    (tmp_path / "go2").touch()
    laptop.wait_for("lost the link to the gateway: nothing came")
    proxy.plug(True)

    assert caller.wait(60) == 0, caller.stderr.read()
    assert heard.read_text().split() == [str(number) for number in range(30)]
    assert (tmp_path / "runs").read_text() == "run\n"
    assert laptop.log.count("linked to the gateway") == 3
    assert "Traceback" not in hub.log + twin.log + laptop.log


def test_an_agent_that_is_not_reached_is_told_what_the_guide_then_does(network, tmp_path):
    hub, laptop = hosts(network, "hub", "laptop")
    guide = (ROOT / "docs/guides/outbound.md").read_text()
    (tmp_path / "notes.py").write_text(re.search(r"```python\n(.*?)```", guide, re.S)[1])
    gateway, serve, send = (
        re.search(rf"^(?:\$ )?(moot {verb} .*)", guide, re.M)[1]
        for verb in ("gateway", "serve", "send")
    )
    laptop.run(tool("nft"), "-f", "-", stdin=FIREWALL % hub.address)
    hub.start("sh", "-c", f"exec {gateway}", MOOT_CONNECT_TIMEOUT="2").wait_for("is listening")
    laptop.env["INVITE"] = hub.run("moot", "invite", "notes")

    laptop.start("sh", "-c", f"exec {serve.removesuffix('--outbound')}").wait_for("add --outbound")
    assert "notes" not in hub.run("moot", "agents")
    refused = hub.attempt("timeout", "15", "sh", "-c", send)
    assert "serve it with --outbound" in refused.stderr
    laptop.process.terminate()
    laptop.process.wait(30)

    laptop.start("sh", "-c", f"exec {serve}").wait_for("registered with", 2)
    assert hub.run("sh", "-c", send) == "GOOD MORNING"
    findings = json.loads(laptop.run("moot", "doctor", "-o", "json"))
    assert {each["level"] for each in findings} == {"ok"}, findings
