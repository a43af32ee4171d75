"""Defines what `moot doctor` reports, and the judgements that several of its checks share."""

import time
from datetime import UTC, datetime
from enum import StrEnum

from msgspec import Struct

_SOON = 14 * 86_400
_DRIFT = 5
_TOO_MUCH_DRIFT = 60  # From here on, tokens between services begin to be refused.


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


class Finding(Struct, frozen=True):
    level: Level
    check: str
    subject: str
    detail: str
    advice: str = ""


class Report:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def ok(self, check: str, subject: object, detail: str) -> None:
        self.findings.append(Finding(Level.OK, check, str(subject), detail))

    def warning(self, check: str, subject: object, detail: str, advice: str) -> None:
        self.findings.append(Finding(Level.WARNING, check, str(subject), detail, advice))

    def problem(self, check: str, subject: object, detail: str, advice: str) -> None:
        self.findings.append(Finding(Level.PROBLEM, check, str(subject), detail, advice))

    def clock(self, subject: str, theirs: float, asked: float, precision: float = 0) -> None:
        """`theirs` was read between `asked` and now. Only a difference that is certain counts."""
        ahead, behind = theirs - time.time(), asked - theirs - precision
        drift = max(ahead, behind)
        if drift < _DRIFT:
            self.ok("clock", subject, f"within {_DRIFT} s of this machine's")
            return
        report = self.problem if drift >= _TOO_MUCH_DRIFT else self.warning
        detail = f"{drift:.0f} s {'ahead of' if ahead > 0 else 'behind'} this machine's"
        report("clock", subject, detail, "turn on NTP on both, as with `timedatectl set-ntp true`")

    def certificate(self, subject: object, ends: float, advice: str) -> None:
        left, day = ends - time.time(), f"{datetime.fromtimestamp(ends, UTC):%Y-%m-%d}"
        if left <= 0:
            self.problem("certificate", subject, f"expired on {day}", advice)
        elif left < _SOON:
            self.warning("certificate", subject, f"expires on {day}", advice)
        else:
            self.ok("certificate", subject, f"good until {day}")
