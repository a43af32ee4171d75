"""Tells the store that owns the files in named folders and buckets from its copies.

A copy lists the same pins as its original, so it would remove what the original still needs. A
store therefore records its own fingerprint, and one that finds another's removes nothing there.
"""

from moot.store.database import Database
from moot.store.documents import Documents

SPACE, OWNER = "store", "owner"
PROBLEM = "the store has been copied or moved, so it removes no files from a named folder or bucket"
ADVICE = "if its original is out of use for good, run `moot store take-over`"


async def is_copy(database: Database) -> bool:
    """Return whether the store has files in a named place that another store may need."""
    owner = await Documents(database, SPACE, str).get(OWNER)
    if owner is None or owner.value == await database.fingerprint():
        return False
    return bool(await database.read("has_named_pins"))


async def take_over(database: Database) -> None:
    await Documents(database, SPACE, str).put(OWNER, await database.fingerprint())
