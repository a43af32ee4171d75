"""Defines the options that commands share. main.py makes each one a MOOT_* variable too."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_STATE = Path(".moot")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    JSONL = "jsonl"


def seconds(text: str | float) -> float:
    """A span such as `90`, `15m` or `30d`, in seconds."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhdw]?)", str(text).strip())
    if not found or not math.isfinite(span := float(found[1]) * _UNITS[found[2]]):
        raise typer.BadParameter(f"{text!r} is not a time; write it like 90s, 15m, 12h or 30d")
    return span


def moment(text: str) -> datetime:
    """A span back from now, or a date and time. One with no zone is local, as printed ones are."""
    with suppress(ValueError, OverflowError):  # This comes first, as 20260301 is no span.
        return datetime.fromisoformat(text).astimezone(UTC)
    with suppress(typer.BadParameter, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=seconds(text))
    problem = f"{text!r} is not a time; write it like 2h, 2026-03-01 or 2026-03-01T14:30"
    raise typer.BadParameter(problem)


def check_life(expires: float | None) -> None:
    if expires is not None and expires < 1:
        raise typer.BadParameter("it must be at least 1s", param_hint="'--expires'")


def _folder(text: str | Path) -> Path:
    return Path(text).expanduser()


State = Annotated[
    Path,
    typer.Option("--state", metavar="DIR", parser=_folder, help="The folder of keys and data."),
]
Gateway = Annotated[
    str | None,
    typer.Option("--gateway", metavar="URL", help="The gateway to use. [default: the local mesh]"),
]
Token = Annotated[
    str | None,
    typer.Option("--token", metavar="TOKEN", help="A bearer token. The local mesh needs none."),
]
Output = Annotated[Format, typer.Option("--output", "-o", help="The form of the result.")]
AgentName = Annotated[
    str | None,
    typer.Option(
        "--agent",
        "-a",
        metavar="NAME|URL",
        help="An agent in the mesh, or any A2A agent's URL. [default: the gateway's router]",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(parser=seconds, metavar="TIME", help="Stop waiting after this long, such as 30s."),
]
Port = Annotated[
    int | None,
    typer.Option(min=0, max=65535, metavar="PORT", help="The HTTP port; 0 picks a free one."),
]
Save = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Save the result's files in this folder, overwriting none."),
]
SkillId = Annotated[
    str | None, typer.Option(metavar="ID", help="The skill to use. [default: the best match]")
]
ContextId = Annotated[
    str | None, typer.Option(metavar="ID", help="An earlier conversation to go on with.")
]
Host = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="The address to listen on. [default: 127.0.0.1]"),
]
AsOperator = Annotated[bool, typer.Option("--operator", help="Let the caller manage the mesh.")]
Scopes = Annotated[
    list[str] | None,
    typer.Option(metavar="AGENT[/SKILL]", help="What it may call. [default: all that NAME may]"),
]
Store = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="sqlite:///FILE or postgresql://… [default: in the state folder]"
    ),
]
