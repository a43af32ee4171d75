"""Logs why tokens were refused, since most clients show their users only the status."""

import time
from contextlib import suppress

from moot.protocol.errors import Unauthenticated
from moot.telemetry import log
from moot.trust import tokens

_QUIET = 60
_MOST_REASONS = 100


class RefusalLog:
    """Logs each reason at most once a minute, so that no stranger can fill the log."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._until = 0.0

    def add(self, header: str, refusal: Unauthenticated) -> None:
        """Log the reason, with the token's issuer and audience but nothing else of it."""
        if (now := time.monotonic()) >= self._until:
            self._logged, self._until = set(), now + _QUIET
        if str(refusal) in self._logged or len(self._logged) >= _MOST_REASONS:
            return
        self._logged.add(str(refusal))
        about = ""
        with suppress(Unauthenticated):
            claims = tokens.unchecked(tokens.bearer_of(header))[1]
            about = f" (it says iss={claims.get('iss')!r:.200}, aud={claims.get('aud')!r:.200})"
        log.warning("refused a token: %s%s", refusal, about)
