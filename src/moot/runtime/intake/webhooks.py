"""Checks and stores the webhooks that callers ask for."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.codec import invalid
from moot.runtime.outbox.webhook_client import AllowedTargets
from moot.runtime.state import Runtime
from moot.store.database import Statement
from moot.store.outbox import Webhook


class Subscriber(Struct):
    """What a webhook or a task may keep of a request's headers."""

    version: str
    credential: str
    extensions: Sequence[str] = ()
    proof: str = ""


class Webhooks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._settings = runtime, runtime.settings
        self._targets = AllowedTargets(runtime.settings.webhook_allow)

    async def check(self, config: t.PushConfig, subscriber: Subscriber) -> Webhook:
        self._targets.check(config)
        config = replace(config, id=config.id or t.new_id(), tenant="")
        others = [
            c for c in await self._runtime.outbox.configs(config.task_id) if c.id != config.id
        ]
        if len(others) >= self._settings.max_push_configs:
            raise invalid("id", f"a task may have {len(others)} push configs (max_push_configs)")
        return Webhook(config, subscriber.version, subscriber.credential)

    async def statements(
        self, request: t.SendRequest, subscriber: Subscriber, task_id: str, position: int
    ) -> list[Statement]:
        """Return what stores the webhook that a message names, if it names one."""
        config = request.configuration and request.configuration.task_push_notification_config
        if not config:
            return []
        # Clients repeat their config with each turn; without an id it would be added each time.
        config = replace(config, task_id=task_id, id=config.id or task_id)
        return self._runtime.outbox.subscribe(await self.check(config, subscriber), position)
