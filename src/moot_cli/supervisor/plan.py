"""Works out the processes that run a moot.toml, and finds mistakes before any of them starts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from moot.protocol.errors import UsageError
from moot.settings import GATEWAY, GATEWAY_PORT, Settings
from moot_cli import config, loader
from moot_cli.supervisor.process import Launch

SAMPLE = Path(str(files("moot_agents") / "sample" / "moot.toml"))
_README = "[Rr][Ee][Aa][Dd][Mm][Ee]*"
_ADDRESS_VARIABLES = {f"MOOT_{name.upper()}" for name in config.ADDRESS}


@dataclass(frozen=True)
class Plan:
    file: config.MeshConfig
    gateway: Launch
    agents: dict[str, Launch]  # still without the gateway to join


def make(path: Path, state: Path, *, port: int | None = None, host: str | None = None) -> Plan:
    file = config.read(path)
    if not file.is_plain:  # The gateway's modules would stay in the supervisor's memory.
        from moot_gateway.config import read as check_gateway

        with _naming(path):
            check_gateway(file.document)
    if not file.document.get("agents"):
        raise UsageError(f'{path} has no agents; add [agents.NAME] with run = "FILE.py" below it')
    # The sample mesh works on the project that the user is in.
    cwd, top = _project(Path.cwd()) if path == SAMPLE else (file.folder, file.folder)
    common = [f"--state={state.absolute()}", "--auth"]

    settings = config.load_settings(file.settings_of(GATEWAY), port=port, host=host)
    arguments = ["gateway", f"--config={path.absolute()}", f"--host={settings.host}", *common]
    gateway = _launch(arguments, cwd, os.environ, settings, GATEWAY_PORT)
    taken = dict.fromkeys((settings.port, settings.grpc_port), GATEWAY)

    agents = {}
    inherited = {key: text for key, text in os.environ.items() if key not in _ADDRESS_VARIABLES}
    for name, entry in file.entries.items():
        with chdir(cwd):
            env = inherited | entry.environment()
        with _naming(path, f"agents.{name}"), _environment(env), chdir(cwd):
            loader.check(file, name)
            settings = config.load_settings(file.settings_of(name))
            for wanted in filter(None, (settings.port, settings.grpc_port)):
                if taken.setdefault(wanted, name) != name:
                    raise UsageError(f"port {wanted} is {taken[wanted]}'s too; change one")
        arguments = ["serve", f"{path.absolute()}:{name}", *common]
        agents[name] = _launch(arguments, top if name == "git" else cwd, env, settings)
    return Plan(file, gateway, agents)


def _project(here: Path) -> tuple[Path, Path]:
    """The nearest folder of a git repository that has a README, and the repository's top.

    mcp-server-git does not look upwards by itself.
    """
    way = [here, *here.parents]
    top = next((each for each in way if (each / ".git").exists()), here)
    inside = way[: way.index(top) + 1]
    return next((each for each in inside if any(each.glob(_README))), here), top


def _launch(
    arguments: list[str], cwd: Path, env: Mapping[str, str], settings: Settings, preferred: int = 0
) -> Launch:
    ports = {"--port": settings.port, "--grpc-port": settings.grpc_port}
    fixed = [f"{flag}={port}" for flag, port in ports.items() if port]
    free = {flag: 0 for flag, port in ports.items() if not port}
    if settings.port is None:
        free["--port"] = preferred
    return Launch([*arguments, *fixed], cwd, dict(env), settings.host, settings.grace, free)


@contextmanager
def _naming(path: Path, table: str = "") -> Iterator[None]:
    """Begin a mistake's text with the file and the table, once each."""
    try:
        yield
    except UsageError as error:
        text = str(error).removeprefix("moot.toml: ")
        where = path if text.startswith(table) else f"{path}: {table}"
        raise UsageError(f"{where}: {text}") from None


@contextmanager
def _environment(env: Mapping[str, str]) -> Iterator[None]:
    """See the variables as the agent will."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(env)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
