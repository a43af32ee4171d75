"""Reads cards from files and folders. A file holds one card, a list, or one to a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moot import settings
from moot.protocol.cards.fields import decode
from moot.protocol.cards.model import Card
from moot.protocol.cards.reader import read_texts
from moot.protocol.errors import BadCard
from moot_cli.output import note, one_line


def read_cards(paths: list[Path], *, verbose: bool) -> dict[str, Card]:
    """Return the cards by name, and warn of repairs: each one if `verbose`, else their count."""
    agents: dict[str, Card] = {}
    repairs = []
    for path in paths:
        for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
            for where, card, warnings in _cards_in(file):
                name = card.name or where
                if name in agents:
                    warnings.append(
                        f"name: an earlier card is {name!r} too; their skills are joined"
                    )
                    card.skills = agents[name].skills + card.skills
                agents[name] = card
                repairs += [f"warning: {where}: {warning}" for warning in warnings]
    if not any(card.skills for card in agents.values()):
        raise BadCard(f"there is no card with a skill in {', '.join(map(str, paths))}")
    if repairs and not verbose:
        repairs = [f"warning: the cards needed {len(repairs)} repairs; --check lists them"]
    for repair in repairs:
        note(one_line(repair), style="yellow")
    return agents


def _cards_in(file: Path) -> Iterator[tuple[str, Card, list[str]]]:
    where = str(file)
    try:
        documents = _documents(settings.read_text(file).encode())
        for number, document in enumerate(documents, 1):
            where = f"{file}, card {number}" if len(documents) > 1 else str(file)
            if not isinstance(document, dict):
                raise BadCard("a card must be a JSON object")
            yield where, *read_texts(document)
    except BadCard as error:
        raise BadCard(f"{where}: {error}") from None


def _documents(raw: bytes) -> list[Any]:
    """The cards in a file that holds one, a list of them, or one to a line."""
    try:
        value = decode(raw)[0]
    except BadCard as error:
        try:
            return [decode(line)[0] for line in raw.splitlines() if line.strip()]
        except BadCard:
            raise error from None
    if isinstance(value, dict) and "skills" not in value:
        value = value.get("cards") or value.get("agents") or value
    return value if isinstance(value, list) else [value]
