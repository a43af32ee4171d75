"""Describes a store as plain tables, in one transaction, whichever database holds it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from moot.store.database import Rows

BATCH = 250  # rows


class Tables(ABC):
    """A source is one moment of a store. A target changes only if `commit` is called.

    Tables and columns are read from the schema, so a migration needs no change here. Any failure
    of the database is raised as UsageError.
    """

    where: str
    format: int  # This is 0 where there is no store yet.
    fingerprint: str  # It is the one that `Database.fingerprint` gives.
    # Each table's columns, sorted. A table comes after those that it refers to.
    columns: dict[str, list[str]]

    @abstractmethod
    async def query(self, statement: str) -> Rows: ...

    @abstractmethod
    def read(self, table: str) -> AsyncIterator[Rows]:
        """Yield all of a table's rows, in batches."""

    @abstractmethod
    async def prepare(self, through: int) -> None:
        """Bring a target to the format `through`, and turn its triggers off until the commit.

        What triggers would write, such as counts, is copied like everything else.
        """

    @abstractmethod
    async def insert(
        self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]
    ) -> None: ...

    @abstractmethod
    async def commit(self) -> None: ...


def quoted(names: Iterable[str]) -> str:
    return ", ".join('"{}"'.format(name.replace('"', '""')) for name in names)
