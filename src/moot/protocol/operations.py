"""Lists the eleven A2A operations, and defines what a wire form that carries them offers."""

from dataclasses import dataclass
from typing import Any, Protocol

from moot.protocol import types as t
from moot.protocol.cards.model import Card


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    name: str  # as A2A 1.0 spells it, on JSON-RPC and gRPC alike
    method: str  # of the service interface
    request: type[t.WireModel]
    response: type[t.WireModel]  # of each event, where it streams
    streams: bool = False


SEND = Operation("SendMessage", "send", t.SendRequest, t.Event)
STREAM = Operation("SendStreamingMessage", "stream", t.SendRequest, t.Event, streams=True)
GET_TASK = Operation("GetTask", "get_task", t.GetTaskRequest, t.Task)
LIST_TASKS = Operation("ListTasks", "list_tasks", t.ListTasksRequest, t.TaskPage)
CANCEL = Operation("CancelTask", "cancel", t.CancelRequest, t.Task)
SUBSCRIBE = Operation("SubscribeToTask", "subscribe", t.SubscribeRequest, t.Event, streams=True)
CREATE_PUSH = Operation(
    "CreateTaskPushNotificationConfig", "create_push", t.PushConfig, t.PushConfig
)
GET_PUSH = Operation("GetTaskPushNotificationConfig", "get_push", t.PushConfigRef, t.PushConfig)
LIST_PUSH = Operation(
    "ListTaskPushNotificationConfigs", "list_push", t.ListPushConfigsRequest, t.PushConfigPage
)
DELETE_PUSH = Operation("DeleteTaskPushNotificationConfig", "delete_push", t.PushConfigRef, t.Empty)
EXTENDED_CARD = Operation("GetExtendedAgentCard", "extended_card", t.ExtendedCardRequest, Card)

PUSH_OPERATIONS = (CREATE_PUSH, GET_PUSH, LIST_PUSH, DELETE_PUSH)
OPERATIONS = (
    SEND,
    STREAM,
    GET_TASK,
    LIST_TASKS,
    CANCEL,
    SUBSCRIBE,
    *PUSH_OPERATIONS,
    EXTENDED_CARD,
)


class Dialect(Protocol):
    """One version's payloads on one binding, in both directions.

    A JSON dialect reads decoded JSON and writes anything that `codec.dumps` takes; a gRPC dialect
    reads and writes bytes. Reading a request raises InvalidParams, naming the field; reading a
    response raises InvalidAgentResponse.
    """

    # What this dialect calls each operation that it has: a JSON-RPC or gRPC method name.
    names: dict[Operation, str]

    def read_request(self, operation: Operation, payload: Any) -> Any: ...

    def write_request(self, operation: Operation, request: Any) -> Any: ...

    def read_response(self, operation: Operation, payload: Any) -> Any: ...

    def write_response(self, operation: Operation, response: Any) -> Any: ...
