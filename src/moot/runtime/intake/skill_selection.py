"""Which skill takes a message, and whether it takes that kind of content."""

from fnmatch import fnmatchcase

from moot.match.index import best_skill
from moot.protocol.codec import invalid
from moot.protocol.errors import ContentTypeNotSupported, Forbidden
from moot.protocol.types import Message, Part
from moot.runtime.skills import REPLY, Handler
from moot.runtime.state import Runtime
from moot.settings import unknown_name
from moot.trust.callers import Caller


def choose(runtime: Runtime, caller: Caller, message: Message) -> Handler | None:
    """Of the caller's skills: the one that the message names, else the best fit."""
    handlers = runtime.agent.handlers
    if not handlers:
        if not runtime.authorizer.permits(caller, REPLY):
            raise Forbidden(f"{caller} may not use this skill")
        return None
    candidates = [each for key, each in handlers.items() if runtime.authorizer.permits(caller, key)]
    candidates = [each for each in candidates if not each.is_internal]
    if wanted := message.metadata.get("skill"):
        if not isinstance(wanted, str) or wanted not in handlers:
            known = [each.skill.id for each in candidates]
            raise invalid("message.metadata.skill", unknown_name("skill", str(wanted)[:100], known))
        candidates = [each for each in candidates if each is handlers[wanted]]
    elif tag := message.metadata.get("tag"):  # A broadcast is for the skills with its tag.
        tagged = [each for each in handlers.values() if tag in each.skill.tags]
        candidates = [each for each in candidates if each in tagged or not tagged]
    if not candidates:
        raise Forbidden(f"{caller} may not use this skill")
    if len(candidates) > 1 and isinstance(data := message.data, dict):
        candidates = [each for each in candidates if each.fits(data)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    text = message.text[: runtime.settings.max_query]
    return handlers[best_skill([each.skill for each in candidates], text).skill]


def check_media(runtime: Runtime, message: Message, handler: Handler | None) -> None:
    modes = (handler and handler.skill.input_modes) or runtime.agent.input_modes
    if "*/*" in modes:
        return
    for index, part in enumerate(message.parts):
        kind = _media_type(part)
        if not any(fnmatchcase(kind, mode.lower()) for mode in modes):
            raise ContentTypeNotSupported(
                f"This agent takes {', '.join(modes)}, not {kind[:100]}",
                field=f"message.parts[{index}].mediaType",
            )


def _media_type(part: Part) -> str:
    if part.media_type:
        return part.media_type.partition(";")[0].strip().lower()
    if part.text is not None:
        return "text/plain"
    return "application/octet-stream" if part.data is None else "application/json"
