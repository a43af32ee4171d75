"""Consent as a person meets it: in the command, the console, an MCP host and a chat client."""

import asyncio
import json
import re

import pytest
from httpx2 import AsyncClient
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import expect

from tests.cli.command import background, moot
from tests.gateway.console.conftest import browser, page  # noqa: F401
from tests.gateway.console.steps import expect_problems, paste_token, press, say, sign_in
from tests.gateway.mesh import running_mesh
from tests.grants.servers import consent, wiki
from tests.grants.test_consent import notes
from tests.interop.oauth_server import oauth_server
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop
LINK = re.compile(r"http://\S+#/consent/[0-9a-f]+")


@pytest.fixture(scope="module")
async def issuer():
    async with oauth_server() as server:
        yield server


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory, issuer):
    folder = tmp_path_factory.mktemp("mesh")
    async with wiki(issuer) as server, running_mesh(folder, notes(server), auth=True) as running:
        yield running


async def test_the_command_waits_while_its_user_consents_in_a_browser(mesh, issuer, page, tmp_path):  # noqa: F811
    where = {"MOOT_GATEWAY": mesh.url, "MOOT_TOKEN": mesh.token("alice")}
    with background(tmp_path, "send", "-a", "notes", "whoami", "--timeout", "90", **where) as send:
        link = (await eventually(lambda: LINK.search(send.output)))[0]
        await paste_token(page, link, mesh.token("bob"))
        await expect(page.get_by_text("This link was made for someone else")).to_be_visible()
        await press(page, "Sign out")
        await paste_token(page, link, mesh.token("alice"))
        await press(page, "Continue")
        await issuer.fail_once()
        await issuer.approve_in(page, "alice-at-the-wiki")
        await expect(page.get_by_role("alert")).to_contain_text("HTTP 503")
        await page.context.clear_cookies()  # Otherwise the issuer would skip its pages.
        await press(page, "Try again")
        await press(page, "Continue")
        await issuer.approve_in(page, "alice-at-the-wiki")
        await expect(page.get_by_text("Consent given")).to_be_visible()
        assert "code" not in page.url
        await eventually(lambda: send.process.poll() is not None)
        assert (send.process.returncode, send.output.split()[-1]) == (0, "alice-at-the-wiki")
    listed = await asyncio.to_thread(moot, tmp_path, "grants", "-o", "json", **where)
    (grant,) = json.loads(listed.stdout)
    revoked = await asyncio.to_thread(moot, tmp_path, "grants", "--revoke", grant["id"], **where)
    assert "at its issuer too" in revoked.stderr
    expect_problems(page, "404", "503")


async def test_the_console_shows_the_link_and_revokes_the_grant(mesh, issuer, page):  # noqa: F811
    await sign_in(page, mesh, "#/try?agent=notes", "carol")
    await say(page, "whoami")
    link = await page.get_by_role("link", name="#/consent/").get_attribute("href")
    await consent(mesh, issuer, link, "carol", login="carol-at-the-wiki")
    await expect(page.get_by_text("carol-at-the-wiki")).to_be_visible()
    await press(page, "Grants", "link")
    await press(page, "Revoke")
    await page.get_by_role("dialog").get_by_role("button", name="Revoke").click()
    await expect(page.get_by_text("No grants")).to_be_visible()


async def test_a_chat_client_gets_the_link_and_then_the_result(mesh, issuer):
    messages = []

    async def turn(text):
        messages.append({"role": "user", "content": text})
        body = {"model": "notes", "messages": messages}
        reply = (await mesh.post("/v1/chat/completions", body, "dave")).raise_for_status().json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        return messages[-1]["content"]

    await consent(mesh, issuer, LINK.search(await turn("whoami"))[0], "dave", login="dave-there")
    assert (await turn("done")).endswith("dave-there")


async def test_an_mcp_host_gets_the_link_and_then_the_result(mesh, issuer):
    async with (
        AsyncClient(headers=mesh.headers("erin"), timeout=60) as http,
        Client(streamable_http_client(f"{mesh.url}/mcp", http_client=http)) as host,
    ):
        sent = await host.call_tool("send_message", {"agent": "notes", "text": "whoami"})
        asked = sent.structured_content
        assert "get_task" in asked["next"]
        await consent(mesh, issuer, LINK.search(asked["text"])[0], "erin")

        async def has_result():
            got = await host.call_tool("get_task", {"task_id": asked["task_id"]})
            return got.structured_content["text"] == "erin"

        await eventually(has_result)
