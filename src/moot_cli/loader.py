"""Loads the Agent that the user named on the command line or in moot.toml."""

import importlib
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

from moot import Agent
from moot.protocol.errors import MootError, UsageError
from moot.settings import unknown_name
from moot_cli.config import MeshConfig

_TARGET = re.compile(r"(?P<source>.*?)(?::(?P<variable>[^\W\d]\w*))?", re.DOTALL)
_LIBRARIES = (
    "<frozen",
    *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent),
    str(Path(__file__).parent.with_name("moot")),
)


def from_config(config: MeshConfig, name: str) -> Agent:
    kind = config.entry(name).kind
    if "run" in kind:
        agent = from_python(kind["run"], config.folder)
    else:
        from moot_agents import from_entry

        if "command" in kind:  # A program inherits no database credential that `env` leaves out.
            kind = {**kind, "env": config.entry(name).process.env}
        agent = from_entry(name, kind, config.folder)
    agent.name = name
    return agent


def check(config: MeshConfig, name: str) -> None:
    """Find what mistakes can be found in an entry without running the user's code."""
    kind = config.entry(name).kind
    if "run" in kind:
        _locate(kind["run"], config.folder)
    else:
        from_config(config, name)


def from_python(target: str, folder: Path) -> Agent:
    """The agent in `FILE.py` or `module`; `:variable` picks one of several."""
    path = _locate(target, folder)
    source, variable = split(target)
    try:
        module = _run_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(_why(error, source), is_transient=_may_pass(error)) from None
    return _pick(module, source, variable)


def _may_pass(error: BaseException) -> bool:
    """Whether an import may have failed on an outage, for which each library has its own error."""
    is_pythons = type(error).__module__ == "builtins"
    return isinstance(error, OSError) or not (is_pythons or isinstance(error, UsageError))


def _locate(target: str, folder: Path) -> Path | None:
    """The file that `target` names, or None for a module that can be imported. Runs nothing."""
    source, _ = split(target)
    path = folder / Path(source).expanduser()
    if is_file(source):
        if not path.is_file():
            raise UsageError(f"there is no file {path}; check the path, or run `moot init`")
        return path
    _extend_path(folder)
    if importlib.util.find_spec(source.partition(".")[0]) is None:
        raise UsageError(f"there is no module {source!r} here or installed; give a .py file")
    return None


def is_file(source: str) -> bool:
    return source.endswith(".py") or not all(part.isidentifier() for part in source.split("."))


def split(target: str) -> tuple[str, str]:
    """The file or module, and the variable if one is named."""
    found = _TARGET.fullmatch(target)
    assert found is not None
    return found["source"], found["variable"] or ""


def _extend_path(folder: Path) -> None:
    # Last, so that a user's `email.py` or `mcp.py` cannot stand in for a module that Moot needs.
    if str(folder.absolute()) not in sys.path:
        sys.path.append(str(folder.absolute()))


def _run_file(path: Path) -> ModuleType:
    path = path.absolute()
    _extend_path(path.parent)
    # Under its own name where that is free, so that its neighbours import this same module.
    name = re.sub(r"\W", "_", path.stem)
    rival = importlib.machinery.PathFinder.find_spec(name)
    if (
        name in sys.modules
        or name in sys.stdlib_module_names
        or (rival and rival.origin != str(path))
    ):
        name = f"_agent_{name}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Not through the bytecode cache, which misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _why(error: BaseException, source: str) -> str:
    """One line on a failed import, pointing at the user's own code."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = f"{_short(own[-1].filename)}, line {own[-1].lineno}" if own else source
    problem = f"{type(error).__name__}: {error}"
    match error:
        case SyntaxError(filename=str(filename)):
            place = f"{_short(filename)}, line {error.lineno}"
            problem = f"{type(error).__name__}: {error.msg}"
        case ModuleNotFoundError():
            problem += f"; install it for {sys.executable}, or fix the name"
        case SystemExit():
            problem = 'it exits when imported; move that under `if __name__ == "__main__"`'
        case MootError():
            problem = str(error)
    return f"cannot load the agent: {place}: {problem}"


def _short(filename: str) -> Path:
    path = Path(filename)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _pick(module: ModuleType, source: str, variable: str) -> Agent:
    agents = {name: value for name, value in vars(module).items() if isinstance(value, Agent)}
    if not agents:
        raise UsageError(f'{source} has no agent; add agent = Agent("name", "What it does.")')
    if variable and variable not in agents:
        raise UsageError(f"{source}: {unknown_name('agent variable', variable, agents)}")
    if variable or "agent" in agents:
        return agents[variable or "agent"]
    first, *others = agents
    if any(agents[other] is not agents[first] for other in others):
        raise UsageError(
            f"{source} has several agents ({', '.join(agents)}); pick one, as in {source}:{first}"
        )
    return agents[first]
