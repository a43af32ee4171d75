"""A gateway and two agents that share nothing but a network."""

import json
import sys
from pathlib import Path

from moot.trust import tls
from moot.trust.authority import Authority
from tests.cli.command import until
from tests.cli.deploy.containers import example

GATEWAY = "https://hub:8710"


def test_agents_join_by_invite_and_outlast_their_gateway(network, tmp_path):
    project = example(tmp_path)
    hub, first, second = network.host("hub", "hub"), network.host("first"), network.host("second")
    for host in (hub, first, second):
        host.cwd = project
        host.env = {"MOOT_STATE": str(tmp_path / host.address), "MOOT_CONNECT_TIMEOUT": "2"}
    hub.start(
        *("moot", "gateway", "--host", "0.0.0.0", "--auth", "--public-url", GATEWAY),
        MOOT_REGISTRATION_LEASE="2",
    ).wait_for("is listening on https://")
    for host, name in ((first, "editor"), (second, "counter")):
        invite = hub.run("moot", "invite", name)
        host.start("moot", "serve", f"desk.py:{name}", "--join", GATEWAY, "--invite", invite)
    for host, name in ((first, "editor"), (second, "counter")):
        host.wait_for("registered with")
        assert [key.name for key in (tmp_path / host.address / "keys").iterdir()] == [f"{name}.pem"]
    token = hub.run("moot", "token", "reader")

    def curl(host, url, body, token=token):
        ca = tmp_path / host.address / "tls/ca.crt"
        headers = (
            f"authorization: Bearer {token}",
            "content-type: application/json",
            "a2a-version: 1.0",
        )
        options = [f"-H{header}" for header in headers]
        done = host.attempt(
            "curl", "-sS", "-m60", "--cacert", ca, *options, "-d", json.dumps(body), url
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def check(host, url, text, **options):
        message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
        answer = curl(host, f"{url}/rest/message:send", {"message": message}, **options)
        return answer["task"]["artifacts"][0]["parts"][0]["text"] if "task" in answer else answer

    def listed():
        return sorted(each["name"] for each in curl(hub, f"{GATEWAY}/registry/find", {})["agents"])

    own = hub.run("moot", "token", "reader", "--audience", "editor")
    fronted, direct = f"{GATEWAY}/agents/editor", f"https://{first.address}:8711"
    assert check(second, fronted, "Harbour reopens") == "2 words: it fits"

    hub.plug(False)
    # Long enough for each side to notice, and for the editor's look-up to go stale.
    until(lambda: listed() == [])
    first.wait_for("cannot register")
    assert check(second, direct, "Ferry runs again", token=own) == "3 words: it fits"
    assert check(second, direct, "No token", token="none")["error"]["code"] == 401

    hub.plug(True)
    until(lambda: listed() == ["counter", "editor"])
    assert check(second, fronted, "Bridge opens to traffic") == "4 words: it fits"
    long_timeout = {"MOOT_CONNECT_TIMEOUT": "30"}
    findings = json.loads(
        first.run("moot", "doctor", "--gateway", GATEWAY, "-o", "json", **long_timeout)
    )
    assert {each["level"] for each in findings} == {"ok"}
    assert f"counter at https://{second.address}:8711" in {each["subject"] for each in findings}


def two_hosts(network, tmp_path):
    project, hosts = example(tmp_path), (network.host("hub", "hub"), network.host("first"))
    for host in hosts:
        host.cwd, host.env = project, {"MOOT_STATE": str(tmp_path / host.address)}
    return hosts


def instance_of(hub):
    [listed] = json.loads(hub.run("moot", "agents", "-o", "json"))
    return listed["instances"][0]["url"]


def test_behind_a_proxy_the_gateway_still_calls_its_agents_over_tls(network, tmp_path):
    hub, first = two_hosts(network, tmp_path)
    front, public = network.host("front", "front"), "https://front"
    # The proxy's certificate comes from a CA that has nothing to do with the mesh.
    outside, own = tmp_path / "outside", Authority(tmp_path / "outside")
    tls.keep_ca(outside, own.pem)
    issued = tls.Issued(outside, "front")
    issued.make(own, ["front"])
    front.start(sys.executable, Path(__file__).with_name("tls_proxy.py"), issued.path, "hub", 8710)
    hub.start("moot", "gateway", "--host", "0.0.0.0", "--auth", "--public-url", public)
    hub.wait_for("is listening on http://")
    invite = hub.run("moot", "invite", "counter", "--hostname", first.address)
    serve = ("moot", "serve", "desk.py:counter", "--invite", invite, "--join")

    refused = first.attempt(*serve, "http://hub:8710")
    assert (refused.returncode, "must begin with https://" in refused.stderr) == (2, True)
    first.start(*serve, public, "--tls-ca", tls.ca_path(outside)).wait_for("registered with")
    assert instance_of(hub) == f"https://{first.address}:8711"
    assert hub.run("moot", "send", "-a", "counter", "one two") == "2"


def test_tls_is_off_only_if_both_sides_say_so(network, tmp_path):
    hub, first = two_hosts(network, tmp_path)
    gateway = ("moot", "gateway", "--host", "0.0.0.0", "--auth")
    hub.start(*gateway, "--trusted-proxy", "127.0.0.1").wait_for("is listening on http://")
    invite = hub.run("moot", "invite", "counter")
    serve = ("moot", "serve", "desk.py:counter", "--invite", invite, "--join", "http://hub:8710")
    first.start(*serve, MOOT_TLS="false").wait_for("the agent must serve https")

    hub.process.terminate()
    hub.process.wait(30)
    hub.start(*gateway, MOOT_TLS="false").wait_for("tokens will cross the network unencrypted")
    first.wait_for("registered with")
    assert instance_of(hub) == f"http://{first.address}:8711"


def test_moot_up_beyond_loopback_serves_tls(network, tmp_path):
    hub, first = two_hosts(network, tmp_path)
    hub.start("moot", "up", "--host", "0.0.0.0").wait_for("The mesh is up at https://")
    ca, token = tmp_path / hub.address / "tls/ca.crt", hub.run("moot", "token", "reader")
    url = f"https://{hub.address}:8710"
    send = ("moot", "send", "-a", "editor", "Ferry runs", "--gateway", url, "--token", token)
    assert first.run(*send, MOOT_TLS_CA=str(ca)) == "2 words: it fits"
    hub.process.terminate()
    hub.process.wait(30)
