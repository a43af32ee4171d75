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
from moot_agents.parts import FileLinks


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
    answers: list[tuple[Any, Message]] = []
    state = None

    async def run() -> dict[str, Any] | None:
        links = FileLinks(ctx)  # Those of the run before may have expired.
        request = {
            **_said(ctx.message, links),
            "skill": ctx.skill,
            "user": ctx.caller.user,
            "task_id": ctx.task_id,
            "context_id": ctx.context_id,
            "history": [{"role": m.role.name.lower(), **_said(m, links)} for m in ctx.history],
            "answers": [{"question": asked, **_said(said, links)} for asked, said in answers],
            "state": state,
        }
        listener = _LineHandler(ctx, program, links)
        await program.run(dumps(request) + b"\n", listener.hear)
        return await listener.finish()

    while question := await ctx.step("run", run):
        answer = await ctx.ask(question["ask"], auth=question["auth"])
        answers.append((question["ask"], answer))
        state = question["state"]


def _said(message: Message, links: FileLinks) -> dict[str, Any]:
    return {"text": message.text, "data": message.data, "files": links.give(message.files)}


class _LineHandler:
    """Acts on the lines of one run."""

    def __init__(self, ctx: Context, program: Program, links: FileLinks) -> None:
        self._ctx, self._program, self._links = ctx, program, links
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
            await ctx.artifact(await self._links.take(parts), line.name)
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
