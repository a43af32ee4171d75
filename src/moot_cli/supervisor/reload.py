"""Restarts only the services that a changed file affects, for `moot up --reload`."""

import ast
import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from moot.protocol.errors import MootError
from moot.settings import GATEWAY
from moot_cli import loader
from moot_cli.config import MeshConfig
from moot_cli.supervisor.mesh import Mesh
from moot_cli.supervisor.plan import Plan

Stamps: TypeAlias = dict[Path, tuple[int, int] | None]

_INTERVAL = 0.3
# An entry may also name files that its agent writes to, and those must not restart it.
_SCRIPTS = {".py", ".js", ".mjs", ".ts", ".sh", ".rb"}
_SOURCE_KEYS = {"card", "instructions", "mcp"}


class Reloader:
    """Make it before the mesh starts, so that no edit goes unseen."""

    def __init__(self, mesh: Mesh, replan: Callable[[], Plan]) -> None:
        self._mesh, self._replan = mesh, replan
        self._file = _stamps([mesh.plan.file.path])
        self._sources = {name: self._look(name) for name in mesh.plan.agents}

    def _look(self, name: str) -> Stamps:
        return _stamps(sources(self._mesh.plan.file, name))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            reasons = await self._read_plan() if _changed(self._file) else {}
            for name, stamps in self._sources.items():
                if path := _changed(stamps):
                    reasons[name] = path
            await asyncio.gather(*(self._restart(name, path) for name, path in reasons.items()))

    async def _read_plan(self) -> dict[str, Path]:
        """Take up a changed moot.toml. Gives the services that it affects."""
        mesh, old = self._mesh, self._mesh.plan
        await asyncio.sleep(_INTERVAL / 3)  # An editor may still be writing.
        self._file = _stamps([old.file.path])
        try:
            mesh.plan = new = self._replan()
        except MootError as error:
            mesh.log.tell(f"{error} (the mesh runs on as it was)", "error")
            return {}
        for name in old.agents.keys() - new.agents.keys():
            mesh.log.tell(f"{name} is no longer in {new.file.path.name}; stopping it")
            del self._sources[name]
            await mesh.remove(name)
        return {
            name: new.file.path
            for name in (GATEWAY, *new.agents)
            if _definition(old.file, name) != _definition(new.file, name)
        }

    async def _restart(self, name: str, path: Path) -> None:
        mesh = self._mesh
        service = mesh.services.get(name)
        mesh.log.tell(f"{path.name} changed; {'restarting' if service else 'starting'} {name}")
        if service:
            await service.stop()
        if name != GATEWAY:
            self._sources[name] = self._look(name)
        if service:
            service.launch = mesh.launch_of(name)
            service.start()
        else:
            mesh.add(name)


def _definition(file: MeshConfig, name: str) -> Any:
    """The part of the file that one service is made from."""
    if name == GATEWAY:
        tables = file.document.get("agents", {})
        return file.document | {"agents": {n: tables[n] for n in tables if n not in file.entries}}
    return (file.entries[name], file.settings_of(name)) if name in file.entries else None


def _stamps(paths: list[Path]) -> Stamps:
    return {path: _stamp(path) for path in paths}


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size


def _changed(stamps: Stamps) -> Path | None:
    return next((path for path, stamp in stamps.items() if _stamp(path) != stamp), None)


def sources(file: MeshConfig, name: str) -> list[Path]:
    """The files that an entry names, and those in the user's folders that they import."""
    kind = file.entries[name].kind
    if "run" in kind:
        source = loader.split(kind["run"])[0]
        is_file = loader.is_file(source)
        found = [file.folder / source] if is_file else list(_modules(file.folder, source))
    else:
        found = [file.folder / text for text in _named_files(kind)]
    roots = {file.folder, *(path.parent for path in found)}
    for path in found:  # grows as it is read
        if path.suffix == ".py":
            found += sorted(set(_imported(path, roots)).difference(found))
    return found


def _named_files(value: Any, key: str = "") -> Iterator[str]:
    match value:
        case dict():
            for inner, item in value.items():
                yield from _named_files(item, inner)
        case list():
            for item in value:
                yield from _named_files(item, key)
        case str() if "\0" not in value and (key in _SOURCE_KEYS or Path(value).suffix in _SCRIPTS):
            yield value


def _imported(path: Path, roots: set[Path]) -> Iterator[Path]:
    with suppress(OSError, SyntaxError, ValueError, IndexError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names):
                    yield from (p for r in roots for n in names for p in _modules(r, n.name))
                case ast.ImportFrom(module, names, level):
                    for root in [path.parents[level - 1]] if level else roots:
                        for each in names:
                            yield from _modules(root, f"{module or ''}.{each.name}")
                case ast.keyword("card", ast.Constant(str(card))):
                    yield from (root / card for root in roots)


def _modules(root: Path, dotted: str) -> Iterator[Path]:
    """Where a module is or would be, since an import is often written before its file."""
    for part in filter(None, dotted.split(".")):
        root /= part
        yield root.with_name(f"{part}.py")
        if not root.is_dir():
            if not root.exists():
                yield root
            return
        yield root / "__init__.py"
