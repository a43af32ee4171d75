"""Gives an agent's calls the proof of whom they are for, and has the gateway renew it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import Retryable, Unauthenticated, Unreachable
from moot.telemetry import current_task
from moot.trust import delegation
from moot.trust.callers import ANONYMOUS
from moot.trust.delegation import Link
from moot.trust.guard import Guard
from moot.trust.tokens import Signer

PATH = "/registry/proofs"
BATCH = 200
_LONGEST = 16  # links; a longer proof is exchanged for one link, so that it fits in a header


class Wanted(Struct):
    """A task that needs a new proof. One that is older than proofs has none to show."""

    task: str
    user: str
    proof: str = ""


class ProofStore(Protocol):
    """Where an agent keeps the proof of each task."""

    async def get(self, task_id: str) -> str: ...

    async def put(self, task_id: str, proof: str) -> None: ...


class Proofs:
    """Makes the tokens with which the current task calls for its user."""

    def __init__(
        self, signer: Signer, guard: Guard, registry: RegistryClient, store: ProofStore
    ) -> None:
        self._signer, self._guard, self._registry, self._store = signer, guard, registry, store

    async def header(self, audience: str, user: str) -> str:
        """Return an Authorization header.

        Where the task has no good proof, it is for the callee to refuse, and to audit that.

        Raises:
            Unreachable: The proof needs renewing, and the gateway does not answer.
        """
        signer, task = self._signer, current_task.get()
        if not self._guard.keyring.proofs_since:
            return signer.header(audience, user=user)
        if user in ("", ANONYMOUS.subject):
            now = time.time()
            own = Link(signer.name, signer.name, now, user=f"agent:{signer.name}", iat=now)
            proof = delegation.sign(signer.key, own)
        else:
            proof = await self._current(task, user) if task else ""
        return signer.header(audience, user=user, proof=proof, task=task)

    async def obtain(self, wanted: Sequence[Wanted]) -> dict[str, str]:
        """Ask the gateway for proofs, and store and return those that it gives."""
        given = await self._registry.request("POST", PATH, dict[str, str], wanted)
        for task, proof in given.items():
            await self._store.put(task, proof)
        return given

    async def _current(self, task: str, user: str) -> str:
        proof, keyring, now = await self._store.get(task), self._guard.keyring, time.time()
        is_usable = False
        with suppress(Unauthenticated):
            chain = delegation.read(proof, keyring)
            is_due = chain.expires - now < min(keyring.proof_lifetime / 10, 600)
            if chain.revoked or not (is_due or len(chain.links) > _LONGEST):
                return proof
            is_usable = chain.expires > now
        try:
            return (await self.obtain([Wanted(task, user, proof)])).get(task, proof)
        except Retryable:
            if is_usable or self._signer.name in keyring.unproved:
                return proof
            raise Unreachable("the gateway must renew this task's proof, and cannot now") from None
