"""Shows a task as its events arrive."""

import asyncio
import json
import shlex
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path

from moot.client.client import Client
from moot.client.reply import parts_of
from moot.protocol import lifecycle
from moot.protocol.consent import awaits_consent
from moot.protocol.errors import InvalidAgentResponse, NotFound, TimedOut
from moot.protocol.extensions import ROUTE
from moot.protocol.files import token_of
from moot.protocol.types import Artifact, Event, Message, Part, Role, Task, TaskState, TaskStatus
from moot_cli import files
from moot_cli.access import Access
from moot_cli.exits import Exit
from moot_cli.options import DEFAULT_STATE, Format
from moot_cli.output import emit, note, one_line, say

_EXITS = {
    TaskState.FAILED: Exit.FAILED,
    TaskState.REJECTED: Exit.REJECTED,
    TaskState.CANCELED: Exit.CANCELED,
}


class _Shown:
    """What has been printed of one artifact.

    Print cannot be taken back. So when an agent starts an artifact again, as after a crash, the new
    text is held back for as long as it repeats the old.
    """

    def __init__(self, earlier: str = "") -> None:
        self.chunks = [earlier] if earlier else []
        self.unrepeated = ""

    def advance(self, text: str, append: bool) -> tuple[str, bool]:
        """What to print for a chunk, and whether that replaces what was printed before."""
        if not append:
            self.chunks, self.unrepeated = [], "".join(self.chunks) + self.unrepeated
        if text:
            self.chunks.append(text)
        old, self.unrepeated = self.unrepeated, ""
        if text.startswith(old):
            return text[len(old) :], False
        if old.startswith(text):
            self.unrepeated = old[len(text) :]
            return "", False
        return "".join(self.chunks), True


class View:
    """Give it each event with `add`, then call `finish`."""

    def __init__(
        self,
        access: Access,
        agent: str | None,
        form: Format = Format.TEXT,
        save: Path | None = None,
        *,
        answering: bool = False,
    ) -> None:
        self.task: Task | None = None
        self.message: Message | None = None
        self._form, self._save, self._answering = form, save, answering
        self._options = _options(access, agent)
        self._shown: dict[str, _Shown] = {}  # by artifact
        self._open = ""  # the artifact whose last line is unfinished
        self._progress = ""
        self._saved: list[Path] = []

    @property
    def is_waiting(self) -> bool:
        return self.task is not None and self.task.status.state in lifecycle.WAITING

    @property
    def is_held(self) -> bool:
        return self.task is not None and lifecycle.is_held(self.task)

    @property
    def question_id(self) -> str | None:
        return lifecycle.question_of(self.task).get("id") if self.task else None

    def add(self, event: Event) -> None:
        if self._form is Format.JSONL:
            emit(event, self._form)
        is_first = self.task is None
        if is_first and (update := event.status_update or event.artifact_update):
            working = TaskStatus(TaskState.WORKING)
            self.task = Task(id=update.task_id, context_id=update.context_id, status=working)
        if self.task is None and event.task is None:
            self.message = event.message
            return
        self.task = lifecycle.apply(self.task, event)
        if self._form is not Format.TEXT:
            return
        if is_first and self._answering and event.task and not lifecycle.settles(event):
            # What came before the question was shown when it was asked.
            self._shown = {
                a.artifact_id: _Shown(_render(parts_of(a))) for a in event.task.artifacts
            }
        elif event.task:
            for artifact in event.task.artifacts:
                self._show(artifact, append=False)
        elif event.artifact_update:
            self._show(event.artifact_update.artifact, append=event.artifact_update.append)
        if event.status and event.status.message and not (lifecycle.settles(event) or self.is_held):
            self._show_progress(event.status.message.text)

    def _show(self, artifact: Artifact, *, append: bool) -> None:
        shown = self._shown.setdefault(artifact.artifact_id, _Shown())
        text, is_changed = shown.advance(_render(parts_of(artifact)), append)
        if is_changed:
            self._warn_of_change()
        if text:
            if self._open != artifact.artifact_id:
                self.end_line()
            say(text, end="")
            self._open = "" if text.endswith("\n") else artifact.artifact_id

    def _warn_of_change(self) -> None:
        self.end_line()
        note("The agent replaced its output; what follows is the new one.", style="yellow")

    def _show_progress(self, text: str) -> None:
        if text and text != self._progress:
            self._progress = text
            if sys.stdout.isatty():  # Elsewhere, a line break would change the result.
                self.end_line()
            note(f"· {one_line(text)}", style="dim")

    def end_line(self) -> None:
        if self._open:
            self._open = ""
            say()

    async def download(self, client: Client) -> None:
        """Save the result's stored files, if that was asked for. Call it before `finish`."""
        for name, part in files.links_in(self._outputs()) if self._save else ():
            assert self._save is not None
            path = files.save(self._save, name, b"")  # This takes a free name.
            try:
                self._saved.append(await client.download(part, path))
            except BaseException as error:
                path.unlink()
                if not isinstance(error, NotFound):
                    raise
                note(f"File {name} is kept outside this mesh: {part.url}", style="yellow")

    def _outputs(self) -> list[Artifact]:
        result = self.task or self.message
        words = _last_words(result) if result else []
        return [*(self.task.artifacts if self.task else ()), Artifact("", words)]

    def finish(self, *, advise: bool = True) -> Exit:
        """Show how things ended, and give the exit code for that."""
        result = self.task or self.message
        if result is None:
            raise InvalidAgentResponse("the agent sent neither a task nor a message")
        for shown in self._shown.values():
            if shown.unrepeated:  # The new text stopped short of the old.
                self._warn_of_change()
                say("".join(shown.chunks).removesuffix("\n"))
        self.end_line()
        words = _last_words(result)
        state = self.task.status.state if self.task else TaskState.COMPLETED
        if self._form is Format.JSON:
            emit(result, self._form)
        elif self._form is Format.TEXT:
            # Beside a result, a closing message is an aside, and its data is for programs.
            is_aside = state is TaskState.COMPLETED and any(a.chunks for a in self._shown.values())
            shown_words = [part for part in words if part.data is None or not is_aside]
            self._show_end(state, _render(shown_words).rstrip("\n"), advise)
        self._offer_files(self._outputs())
        if self.task and (held := lifecycle.pause_of(self.task.metadata).get("held")):
            why = one_line(str(held.get("text", "The task is held.")))
            note(f"{why} An operator can resume it: {self.command('task resume')}", style="red")
        return Exit.HELD if self.is_held else _EXITS.get(state, Exit.DONE)

    def _show_end(self, state: TaskState, words: str, advise: bool) -> None:
        if state in _EXITS:
            note(f"Task {state.label}" + (f": {words}" if words else "."), style="red")
        elif state is TaskState.COMPLETED and any(a.chunks for a in self._shown.values()):
            self._show_progress(words)
        elif words and state in lifecycle.SETTLED:
            say(words)
        if self.task and advise and awaits_consent(self.task):
            note(f"The task waits for consent: {self.command('task subscribe')}", style="yellow")
        elif self.task and advise and self.is_waiting:
            need = "an answer" if state is TaskState.INPUT_REQUIRED else "authorization"
            asked = ("--question", self.question_id) if self.question_id else ()
            command = self.command("send --task", *asked)
            note(f'The task waits for {need}: {command} "..."', style="yellow")
        elif self.task and advise and state not in lifecycle.SETTLED and not self.is_held:
            note(
                f"The task is {_activity(self.task)}: {self.command('task subscribe')}", style="dim"
            )
        elif self.message and advise and _asks_whom(self.message):
            options = shlex.join(["--context", self.message.context_id, *self._options])
            note(f'To reply: moot send {options} "..."', style="yellow")

    def _offer_files(self, artifacts: list[Artifact]) -> None:
        for name, content in files.files_in(artifacts):
            if self._save:
                note(f"Saved {files.save(self._save, name, content)}")
            else:
                self._offer(name, len(content))
        for path in self._saved:
            note(f"Saved {path}")
        for name, part in () if self._save else files.links_in(artifacts):
            self._offer(name, part.size or 0)

    def _offer(self, name: str, size: int) -> None:
        if self._form is Format.TEXT:
            how = f"{self.command('task get')} --save ." if self.task else "give --save DIR"
            note(f"File {name}, {size} bytes. To keep it: {how}")

    def command(self, verb: str, *options: str) -> str:
        """A command on this task, ready to paste."""
        assert self.task is not None
        return shlex.join(["moot", *verb.split(), self.task.id, *options, *self._options])

    @asynccontextmanager
    async def within(self, timeout: float | None) -> AsyncIterator[None]:
        """Wait no longer than `timeout`. If the wait is cut short, say how to take it up again."""
        try:
            async with asyncio.timeout(timeout or None):
                yield
        except BaseException as error:
            self.end_line()
            if self.task and self.task.status.state not in lifecycle.SETTLED:
                note(f"The task may still be running: {self.command('task subscribe')}")
            if isinstance(error, TimeoutError) and timeout:
                raise TimedOut(f"no result within {timeout:g} s") from None
            raise


def _options(access: Access, agent: str | None) -> list[str]:
    given = {
        "-a": agent,
        "--gateway": access.gateway,
        "--state": None if access.state == DEFAULT_STATE else str(access.state),
    }
    return [word for flag, value in given.items() if value for word in (flag, value)]


def _activity(task: Task) -> str:
    waiting = lifecycle.pause_of(task.metadata).get("waiting")
    if waiting is None:
        return task.status.state.label
    until = f" until {waiting['until']}" if waiting.get("until") else ""
    return one_line(f"suspended ({waiting.get('kind', 'waiting')}{until})")


def _asks_whom(message: Message) -> bool:
    route = message.metadata.get(ROUTE)
    return isinstance(route, dict) and route.get("reason") in ("unmatched", "incomplete")


def _last_words(result: Task | Message) -> list[Part]:
    if isinstance(result, Message):
        return result.parts
    if result.status.message:
        return result.status.message.parts
    # Some agents leave their answer in the history alone.
    if result.history and result.history[-1].role is Role.AGENT and not result.artifacts:
        return result.history[-1].parts
    return []


def _render(parts: list[Part]) -> str:
    return "".join(_pieces(parts))


def _pieces(parts: list[Part]) -> Iterator[str]:
    mid_line = False
    for part in parts:
        if part.text is not None:
            yield "\n" * mid_line + part.text
            mid_line = bool(part.text) and not part.text.endswith("\n")
        elif part.bytes is None and not token_of(part):
            text = part.url or json.dumps(part.data, indent=2, ensure_ascii=False)
            yield "\n" * mid_line + text + "\n"
            mid_line = False
