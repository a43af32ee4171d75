"""What the routes under /memories take and give."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

PATH, FORGET_PATH = "/memories", "/memories/forget"
MOST_LISTED = 200
LONGEST_QUERY = 2000
_Name = Annotated[str, Meta(max_length=1000, pattern=r"^[^\x00]*\Z")]


class Whose(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """By default it means the caller's own memories, at every agent."""

    agent: _Name = ""
    user: _Name = ""
    shared: _Name = ""  # the name of memories that an agent shares among its users


class MemoryQuery(Whose, kw_only=True):
    text: Annotated[str, Meta(max_length=LONGEST_QUERY)] = ""  # With it, the best come first.
    before: Annotated[str, Meta(pattern=r"^(-?\d{1,12}(\.\d{1,6})? \w{1,64})?\Z")] = ""
    limit: Annotated[int, Meta(ge=1, le=MOST_LISTED)] = 50


class ForgetRequest(Whose, kw_only=True):
    ids: Annotated[list[_Name], Meta(max_length=MOST_LISTED)] = []
    all: bool = False


class ListedMemory(Struct, rename="camel"):
    agent: str
    id: str
    text: str
    when: datetime
    source: str
    importance: float
    task_id: str
    cites: tuple[str, ...]
    supersedes: tuple[str, ...]
    superseded: bool

    @property
    def position(self) -> tuple[float, str]:
        return self.when.timestamp(), self.id


class MemoryPage(Struct):
    memories: list[ListedMemory] = []  # latest first
    total: int = 0
    next: str = ""  # the `before` of the next page
    unreachable: list[str] = []  # the agents whose memories are missing


class Forgotten(Struct):
    ids: list[str] = []  # those of the request that were found
    count: int = 0  # with what was derived from them
    unreachable: list[str] = []
