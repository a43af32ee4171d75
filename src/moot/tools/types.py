"""Defines what the rest of Moot knows of a tool. Importing this does not import `mcp`."""

from typing import Any, Literal

from msgspec import Struct

from moot.protocol.errors import MootError


class Tool(Struct, frozen=True):
    """One tool of an MCP server. `read_only` and `idempotent` are the server's own claims."""

    name: str
    server: str
    title: str = ""
    description: str = ""
    input_schema: dict[str, Any] = {}
    read_only: bool = False
    idempotent: bool = False


class ToolError(MootError):
    """A tool could not be called or reported an error; the text is the reason."""


class CutOff(ToolError):
    """A call that may not be repeated gave no readable result, so its outcome is unknown."""


class TokenRefused(ToolError):
    """A server refused a user's token, or the lack of one. It has not acted on the request."""

    def __init__(self, token: str, challenge: dict[str, str]) -> None:
        super().__init__("the server refused the user's token")
        self.token, self.challenge = token, challenge


class Elicitation(Struct, frozen=True, omit_defaults=True):
    """A server's elicitation: a form with this schema, or a page to visit."""

    message: str
    schema: dict[str, Any] = {}
    url: str = ""


class Answer(Struct, frozen=True, omit_defaults=True):
    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None


class Pause(Struct, frozen=True, omit_defaults=True):
    """A call that waits for answers. It is stored with the task."""

    questions: dict[str, Elicitation]
    state: str | None = None  # MCP 2026: the server's own note, to be sent back with the answers
    held: str = ""  # earlier versions: names the request, which is still open in this process
    afresh: bool = False  # The server refused the call, and wants it again once this is done.


class Resume(Struct, frozen=True):
    pause: Pause
    answers: dict[str, Answer]


class InputNeeded(ToolError):
    def __init__(self, tool: str, pause: Pause) -> None:
        super().__init__(f"{tool} needs an answer from a person")
        self.pause = pause


class Expired(ToolError):
    """A paused call can no longer be resumed. The answers have not been acted on."""
