"""Defines every limit and default. Each is also a `MOOT_<NAME>` variable. Times are seconds."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct

from moot.protocol.codec import explain, loads
from moot.protocol.errors import ParseError, UsageError

T = TypeVar("T")
Count = Annotated[int, Meta(ge=1)]
Allowance = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]
Span = Annotated[float, Meta(ge=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]

MIB = 1024 * 1024
GATEWAY_PORT = 8710
AGENT_PORT = 8711
GATEWAY = "gateway"  # The name that the gateway's key is held under; no agent may take it.
BEST_MODEL = "sentence-transformers/all-mpnet-base-v2"
LIGHT_MODEL = "Xenova/all-MiniLM-L6-v2"
WORKER = "MOOT_WORKER"  # Set for each process of `moot serve --workers`: its number.


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Sizes, rates and times. docs/reference/limits.md has a row for each."""

    max_body: Count = 16 * MIB
    max_in_flight: Count = 64 * MIB
    max_file: Count = 2048 * MIB
    max_uploads: Count = 20 * 1024 * MIB
    max_nesting: Annotated[int, Meta(ge=8, le=200)] = 64
    max_batch: Count = 32
    max_id_length: Count = 256
    max_card: Count = 1 * MIB
    max_callback: Count = 1 * MIB
    max_query: Count = 4096
    max_task_size: Count = 256 * MIB
    max_unsynced: Count = 256 * 1024
    max_running: Count = 1000
    max_queued: Allowance = 10_000
    max_streams: Count = 10_000
    max_history: Allowance = 50
    max_push_configs: Count = 10
    max_deliveries: Count = 128
    max_agents: Count = 50_000
    max_memories: Count = 250_000
    max_memory_size: Count = 16 * 1024
    max_memory_cache: Count = 256 * MIB
    rate: Span = 5000
    callback_rate: Span = 100

    deadline: Seconds = 3600
    max_depth: Allowance = 8
    max_calls: Allowance = 200
    max_tokens: Allowance = 2_000_000
    max_steps: Count = 10_000

    lease: Seconds = 8
    max_blocked: Seconds = 300
    max_attempts: Count = 3
    grace: Span = 5
    retention: Span = 0
    link_lifetime: Annotated[float, Meta(gt=0, le=366 * 86_400)] = 3600
    audit_retention: Span = 0
    registration_lease: Seconds = 10
    trust_refresh: Seconds = 10
    proof_lifetime: Seconds = 30 * 86_400
    proof_renewal: Span = 365 * 86_400
    grant_grace: Seconds = 86_400

    keep_alive: Seconds = 3
    connect_timeout: Seconds = 5
    idle_timeout: Seconds = 120
    total_timeout: Seconds = 3600
    reconnect_timeout: Span = 30
    stall_timeout: Seconds = 60
    tool_timeout: Seconds = 600
    consent_timeout: Seconds = 86_400
    delivery_timeout: Seconds = 15
    delivery_attempts: Count = 30


class Settings(Limits, frozen=True, kw_only=True):
    """How one process runs. docs/reference/settings.md describes the fields that are no limits."""

    state: str = ".moot"
    store: str = ""
    files: str = ""
    host: str = "127.0.0.1"
    port: Port | None = None
    grpc_port: Port | None = None
    workers: Count = 1
    public_url: str = ""
    public_grpc: str = ""
    trusted_proxies: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    join: str = ""
    outbound: bool = False
    replica_url: str = ""
    auth: bool = False
    open: bool = False
    invite: str = ""
    tls: bool | None = None  # Left out, it is on where a mesh reaches beyond loopback.
    tls_cert: str = ""
    tls_key: str = ""
    tls_ca: str = ""
    mtls: bool = False
    client_ca: str = ""
    webhook_allow: tuple[str, ...] = ()
    question_webhook: Annotated[str, Meta(pattern=r"^(https?://[^\s/]\S*)?$")] = ""
    search_model: str = BEST_MODEL
    log_level: str = "info"

    @property
    def folder(self) -> Path:
        return Path(self.state).expanduser()

    @property
    def memory_model(self) -> str:
        """The default search model is too heavy for every agent that remembers to run its own."""
        return LIGHT_MODEL if self.search_model == BEST_MODEL else self.search_model

    def store_url(self, name: str) -> str:
        return self.store or f"sqlite:///{self.folder / 'data' / name}.db"


def load(**given: Any) -> Settings:
    """Settings from the arguments that are not None, then the environment, then the defaults."""
    values = {name: value for name, value in given.items() if value is not None}
    for field in msgspec.structs.fields(Settings):
        variable = f"MOOT_{field.name.upper()}"
        text = os.environ.get(variable, "").strip()
        if text and field.name not in values:
            is_list = get_origin(field.type) is tuple
            value = text.replace(",", " ").split() if is_list else text
            values[field.name] = read_table(value, field.type, variable, strict=False)
    return read_table(values, Settings, "settings", strict=False)


_NO_NUMBER = {
    "expected `float`, got `str`": "expected a number with no quotes or unit; times are in seconds",
    "expected `int`, got `str`": "expected a whole number with no quotes or unit",
}


def read_table(value: Any, kind: type[T], where: str, *, strict: bool = True) -> T:
    """Check what a user wrote against `kind`. A mistake raises UsageError, naming `where`."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        path, problem = explain(error)
        if unknown := re.fullmatch(r"object contains unknown field `(.*)`", problem):
            problem = unknown_name("key", unknown[1], _keys(msgspec.json.schema(kind)))
        elif wrong := re.fullmatch(r"invalid enum value '(.*)'", problem):
            choices = _choices(msgspec.json.schema(kind), path.rpartition(".")[2])
            problem = unknown_name("value", wrong[1], choices) if choices else problem
        problem = problem.replace(" | null`", "`")  # A key that is left out; TOML has no null.
        problem = _NO_NUMBER.get(problem, problem)
        raise UsageError(f"{where}: {path}: {problem}" if path else f"{where}: {problem}") from None


def _keys(schema: Mapping[str, Any]) -> set[str]:
    return {key for each in schema.get("$defs", {}).values() for key in each.get("properties", ())}


def _choices(schema: Mapping[str, Any], key: str) -> set[str]:
    fields = [each.get("properties", {}).get(key, {}) for each in schema.get("$defs", {}).values()]
    kinds = [kind for field in fields for kind in field.get("anyOf", [field])]
    return {value for kind in kinds for value in kind.get("enum", ()) if isinstance(value, str)}


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is not known, and what was probably meant."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"unknown {what} {name!r}; did you mean {close[0]!r}?"
    more = ", …" if len(names) > 20 else ""
    return f"unknown {what} {name!r}; known: {', '.join(names[:20]) or 'none'}{more}"


def read_text(path: Path) -> str:
    """A file that a person edits, whatever byte order mark and line ends their editor gave it."""
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(text: str, where: object) -> Any:
    """Decode JSON that a person wrote. A mistake raises UsageError, naming `where` and the line."""
    try:
        return loads(text)
    except ParseError as error:
        problem = str(error).removeprefix("Invalid JSON payload: ")
    at = None
    try:
        json.loads(text)  # Its errors say what was expected.
    except json.JSONDecodeError as error:
        at, problem = (
            error.pos,
            error.msg[:1].lower() + re.sub(r"( starting)? at$", "", error.msg[1:]),
        )
    except (ValueError, RecursionError):
        pass
    if at is None and (found := re.search(r" \(byte (\d+)\)", problem)):
        at = len(text.encode()[: int(found[1])].decode(errors="ignore"))
        problem = problem.replace(found[0], "").removeprefix("JSON is malformed: ")
    if at is not None:
        lines = text[:at].split("\n")
        where = f"{where}, line {len(lines)}, column {len(lines[-1]) + 1}"
    raise UsageError(f"{where}: not valid JSON: {problem}")
