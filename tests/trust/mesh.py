"""A gateway, agents and an identity provider in the test's loop, and `moot` run against them."""

import asyncio
import io
import json
import os
import ssl
import time
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stderr, redirect_stdout

import httpx
import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from moot import Agent, Client, Context
from moot.protocol.types import new_id
from moot.server.agent_app import running_agent
from moot.settings import Settings
from moot.trust.keyring import identity
from moot.trust.keys import write_private
from moot.trust.narrowing import INTRODUCTION_PATH, Holder, read_introduction
from moot.trust.tokens import Signer, issue
from moot_cli.access import Access
from moot_cli.main import build
from moot_gateway.app import running_gateway
from tests.support.waiting import eventually

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
QUICK = {"search_model": "none", "grace": 0, "port": 0, "trust_refresh": 0.2}


def agent(name):
    """Says who called it; or, given `to NAME TEXT`, passes TEXT on."""
    made = Agent(name, f"The {name} desk.")

    @made.skill(tags=["desk"])
    async def who(ctx: Context) -> str:
        """Say who is calling."""
        match ctx.text.split(maxsplit=2):
            case ["to", callee, text]:
                return (await ctx.call(text, agent=callee)).text
            case ["ask"]:
                return (await ctx.ask("Well?")).text
            case ["history"]:
                return "said: " + " ".join(message.text for message in ctx.history)
            case ["count"]:
                for number in range(6000):
                    await ctx.write(f"{number} ")
                    await asyncio.sleep(0.01)
        return f"{ctx.caller.name} for {ctx.caller.user}"

    @made.skill(tags=["money"], examples=["transfer wages into the bank"])
    async def pay(ctx: Context, account: str = "") -> str:
        """Transfer wages."""
        return "paid"

    return made


class Mesh(AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.state = folder, folder / "state"
        self.hosts, self._running = {}, {}
        no_roots = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The system's are slow to load.
        self.http = httpx.AsyncClient(timeout=60, verify=no_roots)
        self.push_async_callback(self.http.aclose)
        self.push_async_callback(self._stop_all)

    async def _stop_all(self):
        await asyncio.gather(*map(self.stop, self._running.keys() - {"gateway"}))
        await asyncio.gather(*map(self.stop, list(self._running)))

    async def stop(self, name):
        await self._running.pop(name).aclose()

    async def _run(self, name, service, state):
        self._running[name] = stack = AsyncExitStack()
        self.hosts[name] = host = await stack.enter_async_context(service)
        note = {"pid": os.getpid(), "url": host.addresses.local.url}
        write_private(state / "run" / f"{name}.json", json.dumps(note).encode())
        return host

    async def gateway(self, toml="", name="gateway", **settings):
        """A restarted gateway keeps its port."""
        port = {"port": self.hosts[name].addresses.port} if name in self.hosts else {}
        chosen = Settings(**{**QUICK, "state": str(self.state), "auth": True, **port, **settings})
        await self._run(name, running_gateway(chosen, tomllib.loads(toml)), chosen.folder)

    async def lone(self, made, rules=None, **settings):
        chosen = Settings(**{**QUICK, "state": str(self.state), **settings})
        await self._run(made.name, running_agent(made, chosen, rules=rules), chosen.folder)

    async def join(self, *agents, **settings):
        made = [agent(each) if isinstance(each, str) else each for each in agents]
        for each in made:
            await self.lone(each, **{"join": self.url(), **settings})

        async def are_listed():
            found = await Access(self.state).find(limit=100)
            urls = {instance.url for each in found.agents for instance in each.instances}
            return all(self.url(each.name) in urls for each in made)

        await eventually(are_listed, what="the agents to register")

    def url(self, name="gateway"):
        return self.hosts[name].addresses.local.url

    def proxied(self, name):
        return f"{self.url()}/agents/{name}"

    def token(self, name, **options):
        return issue(self.state, name, **{"lifetime": 3600, **options})

    async def token_at(self, url, token):
        """What a stock client sends to a URL. An agent of a mesh takes only a token of its own."""
        joined = (name for name, host in self.hosts.items() if host.settings.join)
        name = next((each for each in joined if f"{url}/".startswith(f"{self.url(each)}/")), "")
        if not (name and token):
            return token
        if holder := Holder.of(token):
            introduction = await self.http.get(self.url(name) + INTRODUCTION_PATH)
            return holder.narrowed(read_introduction(introduction.content))
        return (await self.exchange(token, name)).json().get("access_token", token)

    async def exchange(self, token, audience):
        form = {"grant_type": EXCHANGE, "subject_token": token, "audience": audience}
        return await self.http.post(f"{self.url()}/auth/token", data=form)

    def on_behalf(self, agent, user, audience):
        """The token with which an agent calls for a user who has sent it a message."""
        given = jwt.decode(self.token(user, audience=agent), options={"verify_signature": False})
        signer = Signer(agent, identity(self.state, agent))
        return signer.header(audience, user=user, proof=given["proof"]).removeprefix("Bearer ")

    async def say(self, url, token, text="hello", skill="who", **options):
        async with Client(url, token=token, **options) as client:
            return await client.send(text, skill=skill)

    async def status(self, url, token):
        """The HTTP status of a ListTasks."""
        headers = {"a2a-version": "1.0", **bearer(await self.token_at(url, token))}
        return (await self.http.get(f"{url}/rest/tasks", headers=headers)).status_code

    async def until_status(self, url, token, wanted):
        async def check():
            return await self.status(url, token) == wanted

        await eventually(check, 30, f"{url} to answer {wanted}")

    async def moot(self, *arguments, state=None):
        """Run a command, and give what it printed."""
        line = [*map(str, arguments), "--state", str(state or self.state)]
        out = io.TextIOWrapper(io.BytesIO(), write_through=True)
        with redirect_stdout(out), redirect_stderr(io.StringIO()):
            await asyncio.to_thread(build(line[0]).main, line, standalone_mode=False)
        return out.buffer.getvalue().decode().strip()

    async def rows(self, *arguments):
        return [json.loads(line) for line in (await self.moot(*arguments, "-ojsonl")).splitlines()]


def bearer(token):
    return {"authorization": f"Bearer {token}"} if token else {}


class Provider:
    """An OpenID provider, which also hands out OAuth tokens for client credentials."""

    def __init__(self):
        self.url, self.grants, self.lifetime, self.down, self.in_body = "", 0, 3600, False, False
        self.rotate()

    def rotate(self):
        self.key, self.kid = rsa.generate_private_key(65537, 2048), new_id()
        self.keys = [{**RSAAlgorithm.to_jwk(self.key.public_key(), True), "kid": self.kid}]

    def token(self, subject, **changes):
        claims = {"iss": self.url, "sub": subject, "aud": "mesh", "exp": time.time() + 3600}
        given = {name: value for name, value in (claims | changes).items() if value is not None}
        return jwt.encode(given, self.key, "RS256", {"kid": self.kid})

    def keycloak(self, kind="Bearer", **changes):
        """Every kind has the header `typ: JWT`. An access token alone has roles and scopes."""
        claims = {"typ": kind, "azp": "app", "sid": new_id(), "email_verified": False}
        if kind == "Bearer":
            claims |= {
                "aud": ["mesh", "account"],
                "scope": "openid profile email",
                "realm_access": {"roles": ["offline_access", "staff"]},
                "resource_access": {"desk.app": {"roles": ["clerk"]}},
            }
        return self.token("f81d4fae", **claims | changes)

    def entra(self, kind="access", **changes):
        """Version 2.0 tokens, which have no `email_verified` and no claim for their kind."""
        claims = {"tid": new_id(), "oid": new_id(), "uti": new_id(), "ver": "2.0"}
        if kind == "access":
            claims |= {"azp": new_id(), "azpacr": "0", "scp": "access_as_user"}
        return self.token("AAAAAIkz", **claims | changes)

    def google(self, **changes):
        """An ID token, the only JWT that Google gives its users."""
        claims = {"iss": "https://accounts.google.com", "azp": "mesh", "at_hash": "HK6E_P6D"}
        return self.token("10769150", **claims | {"email_verified": True} | changes)

    def table(self, name="corp", more=""):
        return f'[auth.oidc.{name}]\nissuer = "{self.url}"\naudience = "mesh"\n{more}\n'

    async def serve(self, request):
        if self.down:
            return web.Response(status=503)
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"})
        if request.path == "/keys":
            return web.json_response({"keys": [{"kty": "oct", "k": "AA"}, *self.keys]})
        form, basic = await request.post(), request.headers.get("authorization")
        in_header = basic == "Basic Y2xpZW50Om9wZW4tc2VzYW1l"
        if not (form.get("client_secret") == "open-sesame" if self.in_body else in_header):
            return web.json_response({"error": "invalid_client", "sent": dict(form)}, status=401)
        self.grants += 1
        token = f"{form.get('scope')}-{self.grants}"
        return web.json_response({"access_token": token, "expires_in": self.lifetime})


@asynccontextmanager
async def provider():
    made = Provider()
    runner = web.ServerRunner(web.Server(made.serve))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    made.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield made
    finally:
        await runner.cleanup()
