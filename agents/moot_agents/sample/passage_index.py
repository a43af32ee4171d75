"""Ranks a folder's passages against a question, by BM25 over stems in SQLite's full-text index."""

import re
import sqlite3
from collections import Counter
from pathlib import Path

from moot_agents.sample.documents import DocumentFile, find_documents, read_document
from moot_agents.sample.passages import Passage, split

_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about an and any are as at be by can could did do does for from get has have how i if
        in into is it its me my of on or our please s say says should show so tell that the their
        there these this to us was we were what when where which who why will with would you
        your""",
    )
)
_MAX_TERMS = 32
_WEAKEST = 0.4  # A passage that scores less than this share of the best is left out.
_WORD = re.compile(r"[^\W_]+")
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{2,}")
_LINK_TARGET = re.compile(r"\]\([^()\s]*\)")
_RECORD = re.compile(r"(change|history|news|release|licen[cs]e|copying|code.of.conduct)", re.I)

_SCHEMA = """CREATE VIRTUAL TABLE passages USING fts5(
    heading, trail, text, content='', tokenize='porter unicode61 remove_diacritics 2')"""
_ADD = "INSERT INTO passages (rowid, heading, trail, text) VALUES (?, ?, ?, ?)"
_SCORE = "SELECT rowid, -bm25(passages, 5, 1.5, 1) FROM passages WHERE passages MATCH ?"


class PassageIndex:
    """The index is rebuilt whenever a document has changed. For one thread at a time."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._documents: list[DocumentFile] = []
        self._passages: list[Passage] = []
        self._index = _build([])

    def refresh(self) -> int:
        """Catch up with the folder, and give the number of documents that have something to say."""
        documents = find_documents(self._root)
        if documents != self._documents:
            texts = ((each.path, read_document(self._root / each.path)) for each in documents)
            self._passages = [passage for path, text in texts for passage in split(path, text)]
            self._index.close()
            self._index, self._documents = _build(self._passages), documents
        return len({passage.file for passage in self._passages})

    def opening(self) -> list[Passage]:
        """How the folder introduces itself: the first prose of its README, or of what it has."""
        prose = [each for each in self._passages if _is_prose(each)] or self._passages
        return sorted(prose, key=lambda passage: -_standing(passage.file))[:1]

    def search(self, question: str, limit: int) -> list[Passage]:
        words = dict.fromkeys(_WORD.findall(_searchable(question).lower()))
        terms = [word for word in words if word not in _STOP_WORDS][:_MAX_TERMS]
        if not terms:
            return self.opening()
        scores: dict[int, float] = {}
        matched: Counter[int] = Counter()
        for term in terms:
            for row, score in self._index.execute(_SCORE, [f'"{term}"']):
                # SQLite gives next to nothing for a word that half of the passages have, which in
                # a small folder is any word.
                scores[row] = scores.get(row, 0) + max(score, 0.1) + min(score * 1e4, 0.1)
                matched[row] += 1
        for row in scores:
            scores[row] *= (matched[row] / len(terms)) ** 0.5 * _standing(self._passages[row].file)
        best = sorted(scores, key=lambda row: (-scores[row], row))[:limit]
        return [self._passages[row] for row in best if scores[row] >= _WEAKEST * scores[best[0]]]


def _build(passages: list[Passage]) -> sqlite3.Connection:
    index = sqlite3.connect(":memory:", check_same_thread=False)
    index.execute(_SCHEMA)
    for row, passage in enumerate(passages):
        *outer, heading = passage.headings or [""]
        trail = " ".join([passage.file.rsplit(".", 1)[0], *outer])
        index.execute(_ADD, [row, *map(_searchable, (heading, trail, passage.text))])
    return index


def _searchable(text: str) -> str:
    """Without link targets, and with scripts that have no spaces cut into pairs of characters."""

    def pairs(run: re.Match[str]) -> str:
        return "".join(f" {run[0][at : at + 2]} " for at in range(len(run[0]) - 1))

    return _UNSPACED.sub(pairs, _LINK_TARGET.sub("]", text))


def _standing(file: str) -> float:
    """A folder's front pages speak for it more than its logs and its deep corners do."""
    *folders, name = file.lower().split("/")
    weight = 1.4 if name.startswith("readme") else 0.5 if _RECORD.match(name) else 1.0
    depth = sum(0.25 if folder in ("doc", "docs") else 1 for folder in folders)
    return weight / (1 + 0.3 * depth)


def _is_prose(passage: Passage) -> bool:
    plain = re.sub(
        r"<[^<>]*>|\[[^\[\]]*\]\([^()]*\)|\S+://\S+", "", passage.text.partition("```")[0]
    )
    return len(_WORD.findall(_searchable(plain))) >= 4
