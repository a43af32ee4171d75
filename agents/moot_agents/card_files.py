"""Finds card files: the ready-made agents' own, and those that an entry names."""

from pathlib import Path

from moot.kit import UsageError

_HERE = Path(__file__).parent
_READY_MADE = "moot:"


def ready_made(name: str) -> Path:
    """The wheel has the cards inside this package; a checkout has them at its top."""
    packaged = _HERE / "cards"
    return (packaged if packaged.is_dir() else _HERE.parents[1] / "cards") / f"{name}.json"


def named(card: str, folder: Path, where: str) -> Path | None:
    """The file for an entry's `card`: a path from `folder`, or `moot:NAME` for a ready-made one."""
    if not card:
        return None
    is_ours = card.startswith(_READY_MADE)
    path = ready_made(card.removeprefix(_READY_MADE)) if is_ours else folder / card
    if not path.is_file():
        raise UsageError(f"{where}: card: there is no file {path}; check the path")
    return path
