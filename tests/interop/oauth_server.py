"""A real OAuth 2 and OpenID Connect server, npm's oidc-provider, and a user who visits its pages.

It registers any client, and takes any login. An access token is a JWT whose `aud` is the
`resource` that was asked for, and without one it is opaque. As OpenID Connect requires, a refresh
token takes the scope `offline_access` together with `prompt=consent`. A public client's refresh
token works once, and a second use ends the whole grant.
"""

import json
from contextlib import asynccontextmanager
from html.parser import HTMLParser

import httpx

from tests.support.peers import Peer


@asynccontextmanager
async def oauth_server(*, scopes=("read", "write"), clients=(), registration=True):
    """Run the server. `clients` are registered ahead of time, each as its RFC 7591 metadata."""
    options = {"scopes": scopes, "clients": clients, "registration": registration}
    async with (
        Peer("oauth").serving(json.dumps(options)) as started,
        httpx.AsyncClient(base_url=started["url"], timeout=60) as http,
    ):
        metadata = (await http.get("/.well-known/openid-configuration")).json()
        yield OAuthServer(http, metadata)


class OAuthServer:
    def __init__(self, http, metadata):
        self._http, self.metadata, self.url = http, metadata, metadata["issuer"]

    async def issued(self):
        """Every token response so far, each with its `grant_type` and `user` too."""
        return (await self._http.get("/test/issued")).json()

    async def set_lifetime(self, seconds):
        """Set how long the access tokens last that are issued from here on."""
        (await self._http.post("/test/lifetime", params={"seconds": seconds})).raise_for_status()

    async def fail_once(self):
        """Have the token endpoint answer one request with 503."""
        (await self._http.post("/test/fail")).raise_for_status()

    async def revoke(self, user):
        """Withdraw a user's grants, so that no refresh token of theirs works."""
        (await self._http.post("/test/revoke", params={"user": user})).raise_for_status()

    async def approve(self, url, user, *, deny=False):
        """Log in and consent at an authorization URL, or at a device's complete verification URL.

        Returns the URL that the server redirects to, unvisited, or None for a device.
        """
        async with httpx.AsyncClient(timeout=60) as browser:
            page = await browser.get(url)
            for _ in range(20):
                if page.is_redirect:
                    target = str(page.next_request.url)
                    if not target.startswith(f"{self.url}/"):
                        return target
                    page = await browser.get(target)
                    continue
                assert page.is_success, page.text[-1000:]
                form = _Form(page.text)
                if form.action is None:
                    return None
                if deny and form.fields.get("prompt") == "consent":
                    page = await browser.get(f"{page.url}/abort")
                    continue
                if "login" in form.fields:
                    form.fields.update(login=user, password="any")
                page = await browser.post(page.url.join(form.action), data=form.fields)
        raise AssertionError(f"the server's pages did not end: {page.text[-1000:]}")

    async def approve_in(self, page, user):
        """Log in and consent in a Playwright page that is on its way to the login form."""
        await page.locator("input[name=login]").fill(user)
        await page.locator("input[name=password]").fill("any")
        await page.get_by_role("button", name="Sign-in").click()
        await page.get_by_role("button", name="Continue", exact=True).click()


class _Form(HTMLParser):
    """The one form of a page."""

    def __init__(self, html):
        super().__init__()
        self.action, self.fields = None, {}
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        given = dict(attrs)
        if tag == "form":
            self.action = given["action"]
        elif tag == "input":
            self.fields[given["name"]] = given.get("value", "")
