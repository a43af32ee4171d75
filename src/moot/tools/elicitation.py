"""Puts a server's question to a person, and reads the reply."""

from collections.abc import Awaitable, Callable

from moot.protocol.types import Message, Part
from moot.tools.form import Form, yes_or_no
from moot.tools.types import Answer, Elicitation

Ask = Callable[[Part], Awaitable[Message]]


async def elicit(tool: str, question: Elicitation, ask: Ask) -> Answer:
    """Ask until the reply is a refusal or fits the question's schema."""
    form = Form(question.schema)
    about = {
        "tool": tool,
        "schema": question.schema,
        **({"url": question.url} if question.url else {}),
    }
    text = f"The tool {tool} asks: {question.message}\n{_guide(question, form)}"
    field = next(iter(form.missing() or form.fields), "")
    while True:
        reply = await ask(Part(text=text, metadata={"elicitation": about}))
        if refusal := _refusal(reply, form, field):
            return refusal
        problem = _take(reply, form, field)
        missing = form.missing()
        if not (problem or missing):
            return Answer("accept", None if question.url else form.values)
        field = missing[0] if missing else field
        wish = f"What is {form.describe(field)}?" if field else "Answer yes or no."
        text = f"{problem}The tool {tool} asks: {question.message}\n{wish}"


def _guide(question: Elicitation, form: Form) -> str:
    if question.url:
        return f"Open {question.url} and answer yes when you are done there, or no to decline."
    if not form.fields:
        return "Answer yes or no."
    required = form.missing()
    fields = [
        form.describe(name) + ("" if name in required else ", if you wish") for name in form.fields
    ]
    first = next(iter(required or form.fields))
    how = f" Answer with a JSON object, or with {first} alone." if fields[1:] else ""
    return f"Give {'; '.join(fields)}.{how} To refuse, answer decline."


def _refusal(reply: Message, form: Form, field: str) -> Answer | None:
    data = reply.data if isinstance(reply.data, dict) and "action" not in form.fields else {}
    word = data.get("action") or reply.text.strip().lower().rstrip(".!")
    if field and word in form.choices(field):
        return None
    if word in ("decline", "cancel"):
        return Answer("decline" if word == "decline" else "cancel")
    if field:  # A longer text that begins with "no" may well be the value.
        refused = word in ("no", "deny") and "boolean" not in form.types(field)
    else:
        refused = yes_or_no(reply) is False
    return Answer("decline") if refused else None


def _take(reply: Message, form: Form, field: str) -> str:
    """Put the reply into the form, and say what is wrong with it."""
    data = reply.data
    if isinstance(data, dict) and data.get("action") == "accept" and "action" not in form.fields:
        data = data.get("content") or {}
    if data == {}:
        return ""
    if not field:
        return "" if yes_or_no(reply) else "That is neither yes nor no. "
    problem = form.take_answer(field, reply.text if data is None else data)
    # Where nothing is required, a plain yes takes the server's defaults.
    return "" if problem and yes_or_no(reply) and not form.missing() else problem
