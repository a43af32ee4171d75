"""Asks a caller for the inputs that the chosen skill needs and their message did not give."""

import re

from msgspec.structs import replace

from moot.match.index import best_skill
from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.codec import digest
from moot.protocol.errors import InvalidParams, UsageError
from moot.protocol.extensions import QUESTION, SCHEMAS
from moot.tools.form import Form
from moot.tools.schemas import check_schema
from moot_gateway.router.memory import Choice, Incomplete
from moot_gateway.router.turn import labelled

_GIVING_UP = re.compile(r"\s*(cancel|never ?mind|forget it)[.!\s]*", re.IGNORECASE)
_INPUT = re.compile(r"data\.([^.\[]+)")

_KINDS = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "yes or no",
    "array": "a list",
    "object": "a JSON object",
    "date": "a date, such as 2030-05-17",
    "date-time": "a date and a time, such as 2030-05-17T19:30:00Z",
    "time": "a time, such as 19:30:00",
}


def question_after(message: t.Message) -> str:
    """Return the id of the question that a message leads to. It is the same for a retry."""
    return digest([message.message_id, "question"])[:12]


def gives_up(message: t.Message) -> bool:
    """Return whether a message asks to drop the incomplete request."""
    return bool(_GIVING_UP.fullmatch(message.text))


def from_refusal(
    card: Card, choice: Choice, request: t.Message, error: InvalidParams, *, answered: bool
) -> Incomplete | None:
    """Return what to ask about a request that an agent refused, or None if asking cannot help.

    Args:
        card: The agent's card, with the skills that the caller may use.
        choice: The router's choice for the request.
        request: The message that the agent was sent.
        error: The agent's refusal.
        answered: Whether the values came in answer to the router's questions. If so, it asks
            again for the one that was refused.
    """
    if not (card.skills and isinstance(values := request.data or {}, dict)):
        return None
    skill = choice.skill or best_skill(card.skills, request.text[:1000]).skill
    extension = card.extension(SCHEMAS)
    schema = extension.params.get(skill) if extension else None
    if not isinstance(schema, dict):
        return None
    try:
        check_schema(schema, "schema")
    except UsageError:
        return None
    values, problem = dict(values), ""
    if (named := _INPUT.match(error.field)) and named[1] in values:
        if not answered:
            return None
        del values[named[1]]
        schema = {
            **schema,
            "required": list(dict.fromkeys([named[1], *schema.get("required", ())])),
        }
        problem = f"That value does not fit {named[1]}: {str(error).partition(': ')[2]}. "
    pending = Incomplete(
        question_after(request), request, replace(choice, skill=skill), schema, values, problem
    )
    return pending if lacks(pending) else None


def lacks(pending: Incomplete) -> list[str]:
    """Return the names of the required inputs that have no value yet."""
    return _form(pending).missing()


def with_answer(pending: Incomplete, answer: t.Message) -> Incomplete:
    """Take an answer's data as several values, or its text as the first that is missing."""
    form, problem = _form(pending), ""
    if answer.data is not None or answer.text.strip():
        given = answer.text if answer.data is None else answer.data
        problem = form.take_answer(next(iter(form.missing() or form.fields), ""), given)
    files = [part for part in answer.parts if part.text is None and part.data is None]
    request = replace(pending.request, parts=[*pending.request.parts, *files])
    return replace(
        pending, id=question_after(answer), request=request, values=form.values, problem=problem
    )


def completed(pending: Incomplete) -> t.Message:
    """Return the caller's first message, with all the values as its data."""
    kept = [part for part in pending.request.parts if part.data is None]
    return replace(pending.request, parts=[*kept, t.Part(data=pending.values)])


def question(pending: Incomplete, context_id: str) -> t.Message:
    """Return the router's question, in words and as the schema of what is still to be given."""
    form, choice = _form(pending), pending.choice
    missing = form.missing() or [name for name in form.fields if name not in form.values]
    wanted = "; ".join(_describe(form, name) for name in missing)
    how = f"Give them all, or begin with {missing[0]}. " if missing[1:] else ""
    text = (
        f"{pending.problem}For {choice.skill}, {choice.agent} needs {wanted}.\n"
        f"{how}To drop the request, answer cancel."
    )
    fields = {name: rules for name, rules in form.fields.items() if name not in form.values}
    schema = {**pending.schema, "properties": fields, "required": form.missing()}
    metadata = {QUESTION: {"id": pending.id, "schema": schema}}
    reply = t.Message(t.new_id(), t.Role.AGENT, [t.Part(text=text)], context_id, "", metadata)
    return labelled(reply, "router", replace(choice, reason="incomplete"))


def _describe(form: Form, name: str) -> str:
    """Name an input, and say in plain words what kind of value it takes."""
    rules = form.fields.get(name)
    written = rules.get("format") if isinstance(rules, dict) else None
    types = form.types(name)
    plain = " or ".join(_KINDS.get(written or each) or _KINDS.get(each, each) for each in types)
    return form.describe(name).replace(f"({' or '.join(types)}", f"({plain}", 1)


def _form(pending: Incomplete) -> Form:
    form = Form(pending.schema)
    form.values.update(pending.values)
    return form
