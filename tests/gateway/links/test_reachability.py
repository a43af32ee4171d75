"""Agents that reach the gateway, though it does not reach them."""

import socket
import time

import pytest
from msgspec.structs import replace

from moot.protocol.errors import Unavailable, UsageError
from moot.server.agent_app import running_agent
from moot.settings import Settings
from tests.gateway.links.linked import Laptop, linked, wire_to
from tests.gateway.mesh import payroll, running_mesh
from tests.support.waiting import eventually


async def test_an_agent_behind_a_closed_port_is_told_and_fails_quickly(tmp_path, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with (
            running_mesh(tmp_path, registration_lease=2) as mesh,
            wire_to(f"http://127.0.0.1:{closed.getsockname()[1]}") as wire,
            running_agent(
                payroll(), replace(mesh.settings, join=mesh.url, public_url=wire.url)
            ) as host,
        ):
            await eventually(lambda: "add --outbound" in caplog.text)
            assert await mesh.find() == {}
            [shown] = (await mesh.get("/console/api/agents")).json()["agents"]
            assert shown["health"] == "failing"
            began = time.monotonic()
            with pytest.raises(Unavailable, match=r"cannot reach it.*--outbound"):
                await mesh.send("show my payslip", "payroll")
            assert time.monotonic() - began < 5

            wire.target = host.addresses.local.url
            await eventually(mesh.find, what="it to be listed once its port is open")
            assert (await mesh.send("show my payslip", "payroll")).data["month"] == 1


async def test_a_guest_links_to_an_open_gateway_and_again_after_its_restart(tmp_path):
    async with (
        running_mesh(tmp_path) as mesh,
        linked(mesh, Laptop().agent, state=str(tmp_path / "guest")),
    ):
        assert (await mesh.send("hi", "laptop", skill="who")).text == "caller-a"
        await mesh.restart()
        assert (await mesh.send("hi", "laptop", skill="who")).text == "caller-a"


async def test_outbound_needs_a_gateway(tmp_path):
    with pytest.raises(UsageError, match="--outbound needs --join"):
        async with running_agent(payroll(), Settings(state=str(tmp_path), outbound=True)):
            pass
