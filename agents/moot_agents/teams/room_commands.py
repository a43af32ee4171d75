"""Runs a room's commands, which read the transcript, let people in and keep shared notes."""

import json
import re
from typing import Any

from moot import Context, Part, Rejected
from moot.kit import json_or_text
from moot_agents.teams.room_access import RoomAccess
from moot_agents.teams.team_run import quoted
from moot_agents.teams.transcript import Transcript

_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)
_USAGE = "/read [AFTER], /who, /invite NAME, /remove NAME, /note KEY, /note KEY VERSION VALUE"
_PAGE = 50
_NUMBER = re.compile(r"[0-9]{1,15}")
_WRITERS_KEPT = 100


Answer = tuple[str, dict[str, Any]]  # for people, and for programs


async def run_command(ctx: Context, access: RoomAccess, transcript: Transcript) -> Part | None:
    """The answer to a command, or None for a post. `{"command": "/read"}` is answered in JSON."""
    as_data = isinstance(ctx.data, dict) and list(ctx.data) == ["command"]
    command = _COMMAND.fullmatch((str(ctx.data["command"]) if as_data else ctx.text).strip())
    if command is None:
        return None
    text, data = await _run(ctx, access, transcript, command[1], command[2] or "")
    return Part(data=data) if as_data else Part(text=text)


async def _run(
    ctx: Context, access: RoomAccess, transcript: Transcript, verb: str, rest: str
) -> Answer:
    match verb, rest.split(maxsplit=2):
        case "read", []:
            return await _read(transcript, None)
        case "read", [after] if _NUMBER.fullmatch(after):
            return await _read(transcript, int(after))
        case "who", []:
            inside = sorted(map(transcript.caller, await access.inside()))
            return "\n".join(inside), {"people": inside}
        case "invite" | "remove", [_, *_]:
            welcome = verb == "invite"
            await ctx.step(verb, access.set_guest, rest, welcome)
            text = f"{rest} is {'now' if welcome else 'no longer'} in the room."
            return text, {"name": rest, "inside": welcome}
        case "note", [key]:
            note = await ctx.notes.get(f"board/{key}")
            return _shown(key, note.value["value"] if note.version else None, note.version)
        case "note", [key, version, value] if _NUMBER.fullmatch(version):
            return await _write(ctx, key, int(version), json_or_text(value))
    raise Rejected(f"That is not a command here. The commands: {_USAGE}")


async def _read(transcript: Transcript, after: int | None) -> Answer:
    end = (await transcript.last()).number
    after = max(end - _PAGE, 0) if after is None else after
    posts = await transcript.between(after + 1, min(after + _PAGE, end))
    text = "\n".join(quoted(f"{post.number}. {post.speaker}", post.text) for post in posts)
    listed = [{"number": p.number, "speaker": p.speaker, "text": p.text} for p in posts]
    return text or "Nothing has been said.", {"posts": listed, "last": end}


async def _write(ctx: Context, key: str, version: int, value: Any) -> Answer:
    async def swap() -> bool:
        # A note lists its latest writers, so a rerun knows its own write from a rival's.
        note = await ctx.notes.get(f"board/{key}")
        writers = note.value["writers"] if note.version else []
        if ctx.task_id in writers:
            return True
        stored = {"value": value, "writers": [*writers, ctx.task_id][-_WRITERS_KEPT:]}
        return note.version == version and await ctx.notes.put(
            f"board/{key}", stored, version=version, user=ctx.caller.user
        )

    if not await ctx.step("note", swap):
        raise Rejected(f"The note {key} is not at version {version}; read it, then try again")
    return _shown(key, value, version + 1)


def _shown(key: str, value: Any, version: int) -> Answer:
    text = f"{key} (version {version}): {json.dumps(value, ensure_ascii=False)}"
    return text, {"key": key, "value": value, "version": version}
