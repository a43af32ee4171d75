"""Keeps the LangGraph checkpoints of one task in that task's graph log."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR

from moot_agents.adapters.langgraph.branches import Branches
from moot_agents.adapters.langgraph.records import CheckpointRecord, GraphLog, Typed, WritesRecord

_Write = tuple[str, str, Typed]  # task, channel, value


class TaskCheckpointer(BaseCheckpointSaver[int]):
    """`said_by(task)` gives the text that is to be stored along with a finished node's writes."""

    def __init__(
        self,
        log: GraphLog,
        said_by: Callable[[str], list[str]],
        branches: Branches,
        serde: SerializerProtocol,
    ) -> None:
        super().__init__(serde=serde)
        self._log, self._said_by, self._branches = log, said_by, branches
        self._checkpoints: dict[str, dict[str, CheckpointRecord]] = {}
        self._values: dict[tuple[str, str, Any], Typed] = {}
        self._writes: dict[tuple[str, str], dict[tuple[str, str, int], _Write]] = {}

    def restore(self, entry: CheckpointRecord | WritesRecord) -> None:
        self._branches.restore_numbers(entry.numbers)
        if isinstance(entry, CheckpointRecord):
            self._checkpoints.setdefault(entry.namespace, {})[entry.id] = entry
            versions = self.serde.loads_typed(entry.checkpoint)["channel_versions"]
            for channel, value in entry.changed.items():
                self._values[entry.namespace, channel, versions[channel]] = value
            return
        writes = self._writes.setdefault((entry.namespace, entry.checkpoint), {})
        for index, (channel, value) in enumerate(entry.writes):
            # A node's first result stands; its errors, interrupts and answers are replaced.
            place = (entry.path, entry.task, WRITES_IDX_MAP.get(channel, index))
            if channel in WRITES_IDX_MAP or place not in writes:
                writes[place] = (entry.task, channel, value)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        namespace = _namespace(config)
        known = self._checkpoints.get(namespace, {})
        saved = known.get(config["configurable"].get("checkpoint_id") or max(known, default=""))
        if saved is None:
            return None
        load = self.serde.loads_typed
        checkpoint = load(saved.checkpoint)
        checkpoint["channel_values"] = {
            channel: load(value)
            for channel, version in checkpoint["channel_versions"].items()
            if (value := self._values.get((namespace, channel, version)))
        }
        writes = sorted(self._writes.get((namespace, saved.id), {}).items())
        return CheckpointTuple(
            _pointing(config, saved.id),
            checkpoint,
            load(saved.metadata),
            _pointing(config, saved.parent) if saved.parent else None,
            [(task, channel, load(value)) for _, (task, channel, value) in writes],
        )

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        dump, values = self.serde.dumps_typed, checkpoint["channel_values"]
        await self._keep(
            CheckpointRecord(
                _namespace(config),
                checkpoint["id"],
                config["configurable"].get("checkpoint_id"),
                dump({**checkpoint, "channel_values": {}}),
                dump(metadata),
                {channel: dump(values[channel]) for channel in new_versions if channel in values},
            )
        )
        return _pointing(config, checkpoint["id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        finished = any(channel not in WRITES_IDX_MAP for channel, _ in writes)
        # A node's error is kept as text, since the object may hold a request and its key.
        writes = [(name, repr(value) if name == ERROR else value) for name, value in writes]
        await self._keep(
            WritesRecord(
                _namespace(config),
                config["configurable"]["checkpoint_id"],
                task_id,
                task_path,
                [(channel, self.serde.dumps_typed(value)) for channel, value in writes],
                self._said_by(task_id) if finished else [],
            )
        )

    # A plain node that invokes a subgraph comes here.

    def put(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return self._log.from_thread(self.aput(*args, **kwargs))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._log.from_thread(self.aput_writes(config, writes, task_id, task_path))

    async def _keep(self, entry: CheckpointRecord | WritesRecord) -> None:
        entry.numbers = self._branches.take_numbers()
        await self._log.on_loop(self._log.add(entry))
        self.restore(entry)


def _namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))


def _pointing(config: RunnableConfig, checkpoint_id: str) -> RunnableConfig:
    place = {"checkpoint_ns": _namespace(config), "checkpoint_id": checkpoint_id}
    return {"configurable": {"thread_id": config["configurable"]["thread_id"], **place}}
