"""Speaks the JSON Lines protocol with a program. docs/guides/frameworks.md defines it.

A task may wait for days, and go on in another process, so no program is kept waiting for an
answer. It prints its question and exits, and is started again with the answer and the `state`
that it left. Each run is a recorded step: one that has finished is never repeated.
"""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from moot import Context, Failed, Message, MootError, Part, Rejected
from moot.kit import dumps, loads, read_table, scrub
from moot_agents.command.program import Program
from moot_agents.parts import with_links


class _Line(Struct, forbid_unknown_fields=True):
    text: str = ""
    status: str = ""
    data: Any = None
    parts: list[Part] = []
    name: str = ""
    tokens: Annotated[int, Meta(ge=0, le=10**12)] = 0
    cost: Annotated[float, Meta(ge=0, le=1e6)] = 0
    model: str = ""
    ask: Any = UNSET
    auth: bool = False
    state: Any = None
    fail: str | UnsetType = UNSET
    reject: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.ask in (None, ""):
            raise ValueError("ask needs a question")
        if self.ask is UNSET and (self.auth or self.state is not None):
            raise ValueError("state and auth go on the line that has ask")


async def converse(ctx: Context, program: Program) -> None:
    request = {
        **_said(with_links(ctx, ctx.message)),
        "skill": ctx.skill,
        "user": ctx.caller.user,
        "task_id": ctx.task_id,
        "context_id": ctx.context_id,
        "history": [
            {"role": each.role.name.lower(), **_said(with_links(ctx, each))} for each in ctx.history
        ],
        "answers": (answers := []),
        "state": None,
    }

    async def run() -> dict[str, Any] | None:
        listener = _LineHandler(ctx, program)
        await program.run(dumps(request) + b"\n", listener.hear)
        return await listener.finish()

    while question := await ctx.step("run", run):
        answer = await ctx.ask(question["ask"], auth=question["auth"])
        answers.append({"question": question["ask"], **_said(with_links(ctx, answer))})
        request["state"] = question["state"]


def _said(message: Message) -> dict[str, Any]:
    others = [part for part in message.parts if part.text is None and part.data is None]
    return {"text": message.text, "data": message.data, "files": others}


class _LineHandler:
    """Acts on the lines of one run."""

    def __init__(self, ctx: Context, program: Program) -> None:
        self._ctx, self._program = ctx, program
        self._unfinished: list[bytes] = []
        self._number = self._understood = 0
        self._stray = ""
        self._question: dict[str, Any] | None = None

    async def hear(self, output: bytes) -> None:
        *ends, rest = output.split(b"\n")
        for end in ends:
            line, self._unfinished = b"".join([*self._unfinished, end]), []
            await self._take(line.decode("utf-8-sig", "replace").strip())
        self._unfinished.append(rest)

    async def finish(self) -> dict[str, Any] | None:
        """The question that the program left, if any."""
        await self.hear(b"\n")
        if self._stray and not self._understood:
            raise self._program.failure("The program wrote no JSON line", self._stray)
        return self._question

    async def _take(self, text: str) -> None:
        self._number += 1
        if not text.startswith("{"):  # Libraries print banners and warnings.
            self._stray = text or self._stray
            self._program.remark(text)
            return
        try:
            line = read_table(loads(text, repair=True), _Line, "line")
        except MootError as error:
            reason = f"Line {self._number} of the program's output is not valid"
            raise self._program.failure(reason, str(error)) from None
        self._understood += 1
        await self._act(line)

    async def _act(self, line: _Line) -> None:
        ctx = self._ctx
        if line.status:
            await ctx.status(line.status)
        await ctx.write(line.text)
        if parts := line.parts if line.data is None else [Part(data=line.data), *line.parts]:
            await ctx.artifact(parts, line.name)
        if line.tokens or line.cost:
            await ctx.spend(tokens=line.tokens, cost=line.cost, model=line.model)
        if line.fail is not UNSET:
            raise Failed(scrub(line.fail, self._program.secrets) or "The program failed")
        if line.reject is not UNSET:
            raise Rejected(scrub(line.reject, self._program.secrets) or "The program declined")
        if line.ask is not UNSET:
            if self._question:
                raise Failed("The program asked twice; it must exit after a question")
            self._question = {"ask": line.ask, "auth": line.auth, "state": line.state}
