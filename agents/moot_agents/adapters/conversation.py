"""Gives every adapter the chat messages, the mesh tools and the wording of model failures."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import ValidationError, to_jsonable_python

from moot import Context, Failed
from moot.kit import Role, well_formed
from moot_agents.mesh_tools import MeshTool, ends_task, mesh_tools
from moot_agents.model.errors import cut_by
from moot_agents.model.schemas import SchemaMismatch, read_json
from moot_agents.parts import in_words


def chat(ctx: Context) -> list[Any]:
    """The conversation so far and the task's message, in the form that both frameworks take."""
    return [
        {"role": "user" if each.role is Role.USER else "assistant", "content": in_words(each.parts)}
        for each in (*ctx.history, ctx.message)
    ]


def as_json(value: Any) -> Any:
    return well_formed(to_jsonable_python(well_formed(value), bytes_mode="base64", fallback=_plain))


def _plain(value: Any) -> Any:
    """Return numpy's numbers and arrays as Python's, and any other object as its text."""
    # A long double stays one in `tolist`.
    plain = value.tolist() if hasattr(value, "tolist") else str(value)
    return float(value) if type(plain) is type(value) else plain


def offered(only: Sequence[str] | None) -> list[MeshTool]:
    return mesh_tools([only] if isinstance(only, str) else only)


async def use(ctx: Context, tool: MeshTool, arguments: str) -> str:
    """What the model is told. Only a failure that it must not work round is raised."""
    try:
        return await tool.run(ctx, read_json(arguments, tool.schema))
    except SchemaMismatch as error:
        return f"Error: the arguments do not fit: {error}"
    except Failed as error:
        if ends_task(error):
            raise
        return f"Error: {error.reason}"


def cut_short(*endings: object) -> Failed | None:
    """The failure, if one of these words for how a reply ended means that it is unfinished."""
    cause = next(filter(None, map(cut_by, endings)), "")
    return Failed(f"The model's reply was cut short by {cause}") if cause else None


def endpoint_failure(error: BaseException) -> Failed | None:
    """What a model's client raised, for the caller. The endpoint's own words can quote the key."""
    status = getattr(error, "status_code", None)
    if status in (401, 403):
        return Failed(f"The model's endpoint refused the key (HTTP {status})")
    if status == 404:
        return Failed("The model's endpoint does not know the model or the path (HTTP 404)")
    if isinstance(status, int):
        return Failed(f"The model's endpoint answered HTTP {status}")
    # By name, since several vendors' clients have a class of their own for this.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "APIConnectionError" in kinds:
        return Failed("The model's endpoint could not be reached, or cut its reply short")
    if "APIError" in kinds:
        return Failed("The model's endpoint reported an error in its reply")
    if isinstance(error, ValueError) and str(error).startswith("No generation"):  # LangChain's
        return Failed(
            "The model's endpoint answered a streamed request with no stream; "
            "if it cannot stream, give the chat model disable_streaming=True"
        )
    return bad_counts(error)


def bad_counts(error: BaseException) -> Failed | None:
    """The failure, if a model's client has refused a reply for its counts of tokens."""
    problems = error.errors() if isinstance(error, ValidationError) else []
    if any("token" in str(each["loc"]) for each in problems):
        return Failed("The model's endpoint reported token counts that are not whole numbers")
    return None
