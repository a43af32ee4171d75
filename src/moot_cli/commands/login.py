"""`moot login` signs in at one of a gateway's issuers, and `moot logout` undoes that."""

import asyncio
import os
import secrets
import sys
import threading
import webbrowser
from dataclasses import replace
from typing import Annotated

import typer
from aiohttp import web
from msgspec import Struct

from moot.client.credentials import UrlOrigin
from moot.client.oauth import (
    DEVICE_GRANT,
    ISSUERS_PATH,
    DeviceCode,
    IssuerRefused,
    OAuthClient,
    SignInOption,
    Tokens,
)
from moot.client.transports.pool import open_http
from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import A2AError, TimedOut, UsageError
from moot.server.address import listen
from moot.settings import load, unknown_name
from moot_cli.access import Access
from moot_cli.logins import Login
from moot_cli.options import DEFAULT_STATE, Gateway, State
from moot_cli.output import note, one_line, say

_CALLBACK = "/callback"
_TIMEOUT = 600


class _Me(Struct):
    name: str


def login(
    gateway: Gateway = None,
    issuer: Annotated[
        str | None,
        typer.Option("--issuer", metavar="NAME", help="Which issuer, if there are several."),
    ] = None,
    device: Annotated[
        bool,
        typer.Option(
            "--device", help="Approve on another device. [default: if there is no browser]"
        ),
    ] = False,
    state: State = DEFAULT_STATE,
) -> None:
    """Sign in at a gateway's issuer. Commands that are given that gateway then act as you."""
    access = Access(state, gateway)
    url = access.gateway_url()
    name = asyncio.run(_log_in(access, url, issuer, device))
    say(f"Signed in as {one_line(name)}. Commands with --gateway {url} act as you.")


def logout(gateway: Gateway = None, state: State = DEFAULT_STATE) -> None:
    """Forget the login at a gateway, and revoke it at its issuer."""
    saved = Login(Access(state, gateway).gateway_url())
    if not saved.path.exists():
        say(f"You are not signed in at {saved.gateway}.")
        return
    try:
        asyncio.run(saved.end())
    except A2AError as error:
        note(f"The issuer has not revoked the login: {one_line(str(error))}", style="yellow")
    say(f"Signed out of {saved.gateway}.")


async def _log_in(access: Access, url: str, issuer: str | None, device: bool) -> str:
    async with open_http(access.settings(url)) as http:
        options = await RegistryClient(http, url).request("GET", ISSUERS_PATH, list[SignInOption])
    option = _choose(options, issuer)
    if not access.is_local(url):
        _check_resource(option, url)
    async with open_http(load()) as http:
        client = await OAuthClient.discover(http, option)
        if device and not client.has_device_flow:
            raise UsageError(f"{option.issuer} has no device flow; leave out --device")
        if device or (client.has_device_flow and not _has_browser()):
            tokens = await _on_another_device(client)
        else:
            tokens = await _in_browser(client)
    me = await replace(access, token=tokens.token).request("GET", "/console/api/me", _Me, url=url)
    option.client_id = client.client_id
    Login(url).save(option, tokens)
    return me.name


def _choose(options: list[SignInOption], name: str | None) -> SignInOption:
    by_name = {each.name: each for each in options}
    if not options:
        raise UsageError("the gateway has no issuer to sign in with; add [auth.oidc.NAME] there")
    if name is None and len(options) > 1:
        raise UsageError(f"give --issuer, with one of {', '.join(by_name)}")
    if name is not None and name not in by_name:
        raise UsageError(unknown_name("issuer", name, by_name))
    return by_name[name] if name else options[0]


def _check_resource(option: SignInOption, url: str) -> None:
    """A server that named another's resource would be sent a token for that (RFC 9728, 3.3)."""
    origin = UrlOrigin.of(url)
    if not (origin.secure or origin.is_local):
        raise UsageError("a login's token travels only over https, or to this machine")
    if option.resource != f"{Login(url).gateway}/mcp":
        named = one_line(option.resource.removesuffix("/mcp"), 200)
        raise UsageError(
            f"the gateway says that its address is {named}; give that as --gateway, "
            "or correct its --public-url"
        )


def _has_browser() -> bool:
    """A browser in the terminal is no use here, and nor is one at the far end of SSH."""
    if os.environ.get("BROWSER"):
        return True
    has_display = sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
    return bool(has_display) and "SSH_CONNECTION" not in os.environ


async def _on_another_device(client: OAuthClient) -> Tokens:
    def show(code: DeviceCode) -> None:
        url = one_line(code.verification_uri_complete or code.verification_uri)
        note(f"On any device, open {url} and confirm the code {one_line(code.user_code)}")

    if not client.client_id:
        await client.register(f"http://127.0.0.1{_CALLBACK}", is_native=True, grants=[DEVICE_GRANT])
    return await client.authorize_device(show)


async def _in_browser(client: OAuthClient) -> Tokens:
    """The issuer sends the browser back to a port on loopback (RFC 8252, section 7.3)."""
    answered: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()

    async def receive(request: web.BaseRequest) -> web.Response:
        state = request.query.get("state", "").encode(errors="replace")
        if answered.done() or not secrets.compare_digest(state, started.state.encode()):
            return web.Response(
                status=400, text="This is not the sign-in that Moot is waiting for."
            )
        answered.set_result(dict(request.query))
        return web.Response(text="You can close this tab, and go back to the terminal.")

    with listen("127.0.0.1", 0) as socket:
        redirect_uri = f"http://127.0.0.1:{socket.getsockname()[1]}{_CALLBACK}"
        if not client.client_id:
            await client.register(redirect_uri, is_native=True)
        started = client.authorize(redirect_uri)
        runner = web.ServerRunner(web.Server(receive, access_log=None))
        await runner.setup()
        try:
            await web.SockSite(runner, socket).start()
            note(f"To sign in, open {started.url}")
            if _has_browser():  # Opening some browsers returns only once they are closed.
                threading.Thread(target=webbrowser.open, args=[started.url], daemon=True).start()
            answer = await asyncio.wait_for(answered, _TIMEOUT)
        except TimeoutError:
            raise TimedOut(f"nobody signed in within {_TIMEOUT // 60} minutes") from None
        finally:
            await runner.cleanup()
    if "code" not in answer:
        raise IssuerRefused(answer.get("error", "no code"), answer.get("error_description", ""))
    return await client.redeem(
        answer["code"], started.verifier, redirect_uri, answer.get("iss", "")
    )
