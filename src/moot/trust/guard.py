"""Authenticates each request and authorizes its caller, in the same way on every binding.

Each answer is kept until the keyring changes, so a known caller costs a few look-ups.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec.structs import replace

from moot.protocol.cards.model import Card, Skill
from moot.protocol.errors import Forbidden, Unauthenticated, Unavailable
from moot.protocol.extensions import SCHEMAS
from moot.settings import GATEWAY, MIB
from moot.trust import authority
from moot.trust.callers import NO_PROOF, OPERATOR, SCOPE, Caller, Proof
from moot.trust.keyring import Keyring
from moot.trust.refusal_log import RefusalLog
from moot.trust.token_verification import KeyringOutdated, LapsedProof, RevokedCaller, prove

API_KEY_HEADER = "x-api-key"
Security = tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]

_MOST_CACHED = 10_000
_MOST_CACHED_BYTES = 8 * MIB  # A token that holds a proof is long, and serves one task.
_MOST_ANSWERS = 200_000
_REFRESH_GAP = 0.5


class Throttle:
    """Shares one run among callers and spaces the runs, so bad credentials cause little work."""

    def __init__(self, gap: float = _REFRESH_GAP) -> None:
        self._gap, self._began = gap, 0.0
        self._lock = asyncio.Lock()

    async def run(self, work: Callable[[], Awaitable[None]]) -> None:
        asked = time.monotonic()
        async with self._lock:
            if self._began < asked:
                await asyncio.sleep(self._began + self._gap - time.monotonic())
                self._began = time.monotonic()
                await work()


class Guard:
    def __init__(
        self, audience: str, keyring: Keyring, is_opaque: Callable[[str], bool] | None = None
    ) -> None:
        self.audience = audience
        self.keyring = keyring
        # Fetches the latest keyring; given an outside issuer's name, that issuer's keys too.
        self.refresh: Callable[[str], Awaitable[None]] | None = None
        # Whether an agent chooses its skill where no policy is applied: another vendor's does.
        self.is_opaque = is_opaque or (lambda agent: False)
        self.resources: tuple[str, ...] = ()  # An outside token may be for one of these URLs.
        self.local = False  # Only this machine can connect.
        self.waiting = False  # This agent has never had its mesh's keyring, and so its policy.
        self.expelled = False  # This agent's key is revoked, so it gets no newer keyring.
        self.insists = False  # It refuses a caller whom an open gateway did not identify.
        self._proofs: dict[str | bytes, Proof] = {}
        self._cached_bytes = 0
        self._answers: dict[tuple[Caller, str, str, bool], bool] = {}
        self._refreshes: defaultdict[str, Throttle] = defaultdict(Throttle)
        self._refusals = RefusalLog()

    @property
    def closed(self) -> bool:
        return self.keyring.auth

    def use(self, keyring: Keyring) -> None:
        if keyring != self.keyring:
            # New tables, so that an answer that a search thread is working out lands in the old.
            self.keyring, self._proofs, self._answers = keyring, {}, {}

    def security(self) -> Security:
        """The schemes and requirements for a card: exactly what `prove` enforces."""
        keyring = self.keyring
        if not self.closed:
            return {}, []
        schemes = {
            "bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer", "bearerFormat": "JWT"}}
        }
        scopes = {"bearer": [SCOPE], "apiKey": [SCOPE]}
        is_member = keyring.proofs_since and self.audience != GATEWAY  # It takes only tokens.
        if keyring.api_keys and not is_member:
            where = {"location": "header", "name": "X-API-Key"}
            schemes["apiKey"] = {"apiKeySecurityScheme": where}
        for name, issuer in keyring.issuers.items():
            # With no discovery document, "bearer" says all there is.
            if not (issuer.jwks_url or is_member):
                found = {"openIdConnectUrl": issuer.discovery_url}
                schemes[f"oidc-{name}"] = {"openIdConnectSecurityScheme": found}
                scopes[f"oidc-{name}"] = issuer.scopes or ["openid"]
        choices = [{name: {"list": scopes[name]}} for name in schemes]
        if keyring.client_ca:
            schemes["mtls"] = {"mtlsSecurityScheme": {"description": "Mutual TLS"}}
            choices = [{**each, "mtls": {"list": [SCOPE]}} for each in (*choices, {})]
        return schemes, [{"schemes": each} for each in choices]

    def allows(self, caller: Caller, agent: str, skill: str = "") -> bool:
        """Whether a caller may see and call an agent or, given one, its skill."""
        answers, question = self._answers, (caller, agent, skill, self.is_opaque(agent))
        answer = answers.get(question)
        if answer is None:
            if len(answers) >= _MOST_ANSWERS:
                answers.clear()
            answer = answers[question] = self._decide(*question)
        return answer

    def _decide(self, caller: Caller, agent: str, skill: str, opaque: bool) -> bool:
        policy = self.keyring.policy
        if self.closed and self.audience == GATEWAY and not caller.issuer:
            return policy.is_listed(agent) and self.is_public(agent, skill)
        if not _in_scope(caller, agent, skill, opaque):
            return False
        if self.is_named_operator(caller):
            return True
        # Any skill of an opaque agent may run, so the caller needs them all. No skill is "*".
        skills = [*policy.named_skills(agent), "*"] if opaque else [skill]
        return all(policy.allows(caller, agent, each) for each in skills)

    def may_see(self, caller: Caller, agent: str) -> bool:
        """Return whether the user at the top of the caller's chain may know of an agent.

        A user who reaches the agent only through another, as in "guest via front", may not.
        """
        policy, user = self.keyring.policy, caller.top
        if not self.closed or self.is_named_operator(user) or policy.is_operator(user):
            return True
        return policy.allows(user, agent)

    def in_scope(self, caller: Caller, agent: str, skill: str) -> bool:
        """Return whether a caller's credential reaches a skill, whatever the policy says."""
        return _in_scope(caller, agent, skill, opaque=False)

    def is_public(self, agent: str, skill: str = "") -> bool:
        """Whether it may be shown to someone who has not said who they are."""
        policy = self.keyring.policy
        skills = [*policy.named_skills(agent), "*"] if self.is_opaque(agent) else [skill]
        is_known = self.local or not self.waiting
        return is_known and all(policy.is_public(agent, each) for each in skills)

    def is_operator(self, caller: Caller) -> bool:
        """On an open service that only this machine can reach, everyone is."""
        return (self.local and not self.closed) or self.is_named_operator(caller)

    def is_named_operator(self, caller: Caller) -> bool:
        return OPERATOR in caller.scopes

    async def authenticate(
        self, headers: Mapping[str, str], certificate: bytes | None = None
    ) -> Caller:
        return (await self.prove(headers, certificate)).caller

    async def prove(self, headers: Mapping[str, str], certificate: bytes | None = None) -> Proof:
        """A token or an API key names the caller; failing those, a client certificate does."""
        if self.expelled:
            raise Unavailable("This agent's key has been revoked, so it takes no more calls")
        shown = self._certified(certificate) if self.keyring.client_ca else None
        header = authorization(headers)
        if shown and not header and not shown.caller.is_agent:
            return shown
        if self.closed:
            return await self.prove_token(header)
        try:  # An open service still honours a good token, so that callers stay apart.
            return await self.prove_token(header) if header else NO_PROOF
        except Unauthenticated:
            return NO_PROOF

    async def prove_token(self, header: str) -> Proof:
        try:
            proof = self._proofs.get(header)
            if proof is None or proof.expires <= time.time():  # Its chain may be what has expired.
                proof = self._admit(header, await self._verify(header))
                if proof.expires <= time.time():
                    raise Unauthenticated("The token has expired")
            if proof.lapse:
                raise LapsedProof(proof)
        except Unauthenticated as refusal:
            if header and self.closed:
                self._refusals.add(header, refusal)
            raise
        return proof

    async def _verify(self, header: str) -> Proof:
        if self.waiting and header:
            await self.refresh_keys()
            if self.waiting and self.closed:
                raise Unavailable("This agent has yet to hear from its gateway who may call it")
        try:
            return prove(header, self.keyring, self.audience, self.resources)
        except KeyringOutdated as stale:
            await self.refresh_keys(stale.issuer)
        try:
            return prove(header, self.keyring, self.audience, self.resources)
        except KeyringOutdated as stale:
            # The token may well be good, and a client that is refused throws its login away.
            if stale.issuer and not self.keyring.issuer_keys.get(stale.issuer):
                problem = f"The token cannot be checked until {stale.issuer} has given its keys"
                raise Unavailable(problem) from None
            raise Unauthenticated(str(stale)) from None

    def _certified(self, certificate: bytes | None) -> Proof:
        if not certificate:
            raise Unauthenticated("A client certificate is required")
        proof = self._proofs.get(certificate)
        if proof is None:
            proof = self._admit(certificate, authority.prove(certificate, self.keyring.mesh_ca))
        if proof.expires <= time.time():  # A connection can outlive its certificate.
            raise Unauthenticated("The client certificate has expired")
        return proof

    def _admit(self, credential: str | bytes, proof: Proof) -> Proof:
        caller = proof.caller
        if self.keyring.revokes(proof):
            raise RevokedCaller(proof)
        is_guest = caller.is_agent and caller.subject in self.keyring.guests
        if self.insists and (is_guest or not caller.issuer):
            raise Unauthenticated("This agent requires a token, though its gateway does not")
        if caller.scopes == (SCOPE,) and self.keyring.policy.is_operator(caller):
            proof = proof._replace(caller=replace(caller, scopes=(SCOPE, OPERATOR)))
        if proof.chain and not self.closed:
            proof = proof._replace(chain="")
        if len(self._proofs) >= _MOST_CACHED or self._cached_bytes > _MOST_CACHED_BYTES:
            self._proofs, self._cached_bytes = {}, 0
        self._cached_bytes += len(credential)
        self._proofs[credential] = proof
        return proof

    async def refresh_keys(self, issuer: str = "") -> None:
        if refresh := self.refresh:
            known = issuer if issuer in self.keyring.issuers else ""
            await self._refreshes[known].run(lambda: refresh(known))


def authorization(headers: Mapping[str, str]) -> str:
    """The Authorization header, or an API key in its form."""
    header = headers.get("authorization", "")
    if not header and API_KEY_HEADER in headers:
        return f"Bearer {headers[API_KEY_HEADER]}"
    return header


def forbidden(caller: Caller, deed: str) -> Forbidden:
    """A narrowed credential's scopes are named, since the policy may well allow its holder."""
    if caller.on_behalf_of:  # The user may come to read this, and may know of neither agent.
        deed = "call that agent" if deed.startswith("call ") else deed
        return Forbidden(f"An agent that works for {caller.on_behalf_of} may not {deed}")
    is_narrowed = caller.scopes and SCOPE not in caller.scopes
    how = f" with the scopes {' '.join(caller.scopes)[:200]}" if is_narrowed else ""
    return Forbidden(f"{caller} may not {deed}{how}")


def with_skills(card: Card, skills: list[Skill]) -> Card:
    """The card with only these of its skills. The others' input schemas go with them."""
    if len(skills) == len(card.skills):
        return card
    kept = {skill.id for skill in skills}
    extensions = [
        replace(each, params={key: schema for key, schema in each.params.items() if key in kept})
        if each.uri == SCHEMAS
        else each
        for each in card.capabilities.extensions
    ]
    capabilities = replace(card.capabilities, extensions=extensions)
    return replace(card, skills=skills, capabilities=capabilities)


def _in_scope(caller: Caller, agent: str, skill: str, opaque: bool) -> bool:
    whole, narrow = f"{SCOPE}:{agent}", caller.scopes
    if not narrow or any(each in narrow for each in (SCOPE, OPERATOR, whole)):
        return True
    if opaque:
        return False
    return f"{whole}/{skill}" in narrow if skill else any(s.startswith(f"{whole}/") for s in narrow)
