"""The agent at the gateway's own card: it passes each message to the agent that fits it."""

from importlib.metadata import version

from moot.protocol import types as t
from moot.protocol.card import Capabilities, Card, Extension, Skill
from moot.protocol.errors import ExtendedCardNotConfigured, NotFound, TaskNotFound
from moot.protocol.extensions import RESUME
from moot.server.service import Call
from moot_gateway.forwarding import Forwarder, forwarder, list_tasks
from moot_gateway.search import Query
from moot_gateway.state import Gateway

_MODES = ["text/plain", "application/json", "*/*"]


class Router:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.card = Card(
            "router",
            "Passes each message to the agent in this mesh that fits it best.",
            version("moot"),
            [],
            Capabilities(True, True, [Extension(RESUME)]),
            _MODES,
            _MODES,
            [Skill("route", "Route", "Say what you need; the right agent answers.", ["router"])],
        )

    async def _of_task(self, call: Call, task_id: str) -> Forwarder:
        known = await self._gateway.ledger.owned(call.caller.owner, "", task_id)
        if known is None or known.agent not in self._gateway.registry.entries:
            raise TaskNotFound
        return forwarder(self._gateway, self._gateway.registry.entries[known.agent])

    async def _of_message(self, call: Call, message: t.Message) -> Forwarder:
        if message.task_id:
            return await self._of_task(call, message.task_id)
        text = message.text[: self._gateway.settings.max_query]
        query = Query(text, skill=str(message.metadata.get("skill", "")), limit=1)
        for hit in await self._gateway.search.find(call.caller, query):
            return forwarder(self._gateway, hit.entry)
        raise NotFound("No running agent fits this message")

    async def send(self, call: Call, request: t.SendRequest) -> t.Event:
        return await (await self._of_message(call, request.message)).send(call, request)

    async def stream(self, call: Call, request: t.SendRequest) -> t.Stream:
        return await (await self._of_message(call, request.message)).stream(call, request)

    async def get_task(self, call: Call, request: t.GetTaskRequest) -> t.Task:
        return await (await self._of_task(call, request.id)).get_task(call, request)

    async def list_tasks(self, call: Call, request: t.ListTasksRequest) -> t.TaskPage:
        return await list_tasks(self._gateway, call, "", request)

    async def cancel(self, call: Call, request: t.CancelRequest) -> t.Task:
        return await (await self._of_task(call, request.id)).cancel(call, request)

    async def subscribe(self, call: Call, request: t.SubscribeRequest) -> t.Stream:
        return await (await self._of_task(call, request.id)).subscribe(call, request)

    async def create_push(self, call: Call, request: t.PushConfig) -> t.PushConfig:
        return await (await self._of_task(call, request.task_id)).create_push(call, request)

    async def get_push(self, call: Call, request: t.PushConfigRef) -> t.PushConfig:
        return await (await self._of_task(call, request.task_id)).get_push(call, request)

    async def list_push(self, call: Call, request: t.ListPushConfigsRequest) -> t.PushConfigPage:
        return await (await self._of_task(call, request.task_id)).list_push(call, request)

    async def delete_push(self, call: Call, request: t.PushConfigRef) -> t.Empty:
        return await (await self._of_task(call, request.task_id)).delete_push(call, request)

    async def extended_card(self, call: Call, request: t.ExtendedCardRequest) -> Card:
        raise ExtendedCardNotConfigured
