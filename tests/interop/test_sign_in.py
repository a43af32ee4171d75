"""MCP hosts, the console and `moot login` sign in at a real OAuth server."""

import asyncio
import json
import os
import re
import stat
import sys
import time

import httpx
import httpx2
import pytest
from mcp import Client as McpClient
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import expect

from moot.server.address import listen
from tests.gateway.console.conftest import browser, page  # noqa: F401
from tests.interop.oauth_server import oauth_server
from tests.support.waiting import eventually
from tests.trust.mesh import Mesh

pytestmark = pytest.mark.interop
PRESET = {
    "client_id": "moot",
    "application_type": "native",
    "token_endpoint_auth_method": "none",
    "grant_types": ["authorization_code", "refresh_token"],
    "redirect_uris": ["http://127.0.0.1/callback"],
}


def table(server, more=""):
    return f'[auth.oidc.corp]\nissuer = "{server.url}"\naudience = "moot"\n{more}\n'


@pytest.fixture(scope="module")
async def running_server():
    async with oauth_server(clients=[PRESET]) as running:
        yield running


@pytest.fixture
async def server(running_server):
    await running_server.set_lifetime(3600)
    return running_server


@pytest.fixture(scope="module")
async def office(running_server, tmp_path_factory):
    async with Mesh(tmp_path_factory.mktemp("office")) as made:
        await made.gateway(table(running_server, 'scopes = ["read"]'), trust_refresh=2)
        await made.join("front", trust_refresh=2)
        yield made


async def ask_as_mcp_host(server, url, user):
    visits = []

    async def visit(local):
        async with httpx.AsyncClient() as http:
            await http.get(await server.approve((await http.get(local)).headers["location"], user))

    async def open_url(local):
        visits.append(asyncio.create_task(visit(local)))

    http = httpx2.AsyncClient(auth=BrowserAuth("A host", open_url=open_url), timeout=60)
    async with http, McpClient(streamable_http_client(f"{url}/mcp", http_client=http)) as client:
        result = await client.call_tool(
            "send_message", {"agent": "front", "skill": "who", "text": "hi"}
        )
    await asyncio.gather(*visits)
    assert len(visits) == 1
    return result.model_dump_json()


async def test_an_mcp_host_signs_in_by_itself(server, office):
    assert "corp:alice for corp:alice" in await ask_as_mcp_host(server, office.url(), "alice")


async def test_an_mcp_host_signs_in_at_a_public_url_with_no_scopes_set(server, tmp_path):
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    public = f"http://localhost:{port}/mesh"
    async with Mesh(tmp_path) as mesh:
        await mesh.gateway(table(server), port=port, public_url=public)
        await mesh.join("front")
        assert "corp:bob for corp:bob" in await ask_as_mcp_host(server, public, "bob")


class Command:
    """Runs `moot` as a user on another machine would: with no state folder, and no browser."""

    def __init__(self, folder):
        self.folder = folder
        unwanted = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
        self.env = {name: value for name, value in os.environ.items() if name not in unwanted}
        self.env |= {"HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}

    async def __call__(self, *arguments, visit=None, **env):
        pipe = asyncio.subprocess.PIPE
        line = sys.executable, "-m", "moot_cli", *arguments
        process = await asyncio.create_subprocess_exec(
            *line, cwd=self.folder, env=self.env | env, stdout=pipe, stderr=pipe
        )
        try:
            if visit:
                said = (await process.stderr.readline()).decode()
                await visit(re.search(r"open (\S+)|$", said)[1] or pytest.fail(said))
            return b"".join(await process.communicate()).decode()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()

    async def log_in(self, server, url, user, **how):
        async def visit(address):
            back = httpx.URL(await server.approve(address, user, **how))
            async with httpx.AsyncClient() as http:
                assert (await http.get(back.copy_set_param("state", "other"))).status_code == 400
                await http.get(back)

        return await self("login", "--gateway", url, visit=visit, BROWSER="true")

    def saved(self):
        return list(self.folder.rglob("logins/*.json"))


async def test_the_command_logs_in_renews_and_logs_out(server, office, tmp_path):
    moot, url = Command(tmp_path), office.url()
    send = "send", "--gateway", url, "-a", "front", "--skill", "who", "hello"
    await server.set_lifetime(3)
    assert "Signed in as corp:carol" in await moot.log_in(server, url, "carol")
    (path,) = moot.saved()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    first = json.loads(path.read_text())
    await server.set_lifetime(3600)
    await eventually(lambda: time.time() > first["renew_at"])
    # The server would end the grant if both used the one refresh token.
    for said in await asyncio.gather(moot(*send), moot(*send)):
        assert "corp:carol for corp:carol" in said
    renewed = json.loads(path.read_text())
    assert renewed["refresh_token"] != first["refresh_token"]
    direct = await moot("send", "--gateway", url, "-a", office.url("front"), "hello")
    assert "A bearer token is required" in direct

    assert "Signed out" in await moot("logout", "--gateway", url)
    assert not moot.saved()
    form = {"grant_type": "refresh_token", "refresh_token": renewed["refresh_token"]}
    form["client_id"] = renewed["option"]["clientId"]
    refusal = await office.http.post(server.metadata["token_endpoint"], data=form)
    assert refusal.json()["error"] == "invalid_grant"


async def test_with_no_browser_the_command_uses_the_device_flow(server, office, tmp_path):
    moot, url = Command(tmp_path), office.url()
    await server.set_lifetime(3)
    await server.fail_once()
    said = await moot("login", "--gateway", url, visit=lambda at: server.approve(at, "dave"))
    assert "Signed in as corp:dave" in said
    assert (await server.issued())[-1]["grant_type"].endswith("device_code")
    await server.revoke("dave")
    await server.fail_once()
    await eventually(lambda: time.time() > json.loads(moot.saved()[0].read_text())["expires_at"])
    assert "your login cannot be renewed just now" in await moot("agents", "--gateway", url)
    assert (await moot("agents", "--gateway", url)).endswith(f"`moot login --gateway {url}`\n")


async def test_a_client_that_was_registered_ahead_and_a_user_who_declines(server, tmp_path):
    moot = Command(tmp_path)
    async with Mesh(tmp_path) as mesh:
        await mesh.gateway(table(server, 'client_id = "moot"'))
        assert "access_denied" in await moot.log_in(server, mesh.url(), "erin", deny=True)
        assert not moot.saved()
        assert "Signed in as corp:erin" in await moot.log_in(server, mesh.url(), "erin")
        assert json.loads(moot.saved()[0].read_text())["option"]["clientId"] == "moot"


async def test_the_console_signs_in_renews_and_signs_out(server, office, page):  # noqa: F811
    async def tokens():
        return [each for each in await server.issued() if each["user"] == "frank"]

    async def is_renewed():
        return len(await tokens()) > 1

    async def is_revoked():
        form = {"token": (await tokens())[-1]["refresh_token"], "client_id": "moot"}
        found = await office.http.post(server.metadata["introspection_endpoint"], data=form | own)
        return found.json() == {"active": False}

    await server.set_lifetime(6)
    await page.goto(f"{office.url()}/console#/tasks")
    await page.get_by_role("button", name="Sign in with corp").click()
    await server.approve_in(page, "frank")
    await expect(page.get_by_text("corp:frank").first).to_be_visible()
    assert page.url == f"{office.url()}/console#/tasks"
    await server.set_lifetime(3600)
    await eventually(is_renewed)
    started = await office.http.post(
        f"{office.url()}/console/api/issuer/start", json={"issuer": "corp"}
    )
    own = {"client_id": started.json()["clientId"]}
    assert not await is_revoked()
    async with page.expect_popup() as copied:  # It starts with a copy of this tab's storage.
        await page.evaluate("void open(location.href)")
    copy = await copied.value
    await expect(copy.get_by_text("corp:frank").first).to_be_visible()
    assert "refreshToken" not in await copy.evaluate("JSON.stringify(sessionStorage)")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("button", name="Sign in with corp")).to_be_visible()
    await eventually(is_revoked)


async def test_the_console_ignores_an_answer_that_it_did_not_ask_for(office, page):  # noqa: F811
    await page.goto(f"{office.url()}/console?code=theirs&state=theirs")
    await expect(page.get_by_text("That sign-in did not begin in this tab")).to_be_visible()
