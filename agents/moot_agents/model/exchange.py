"""The attempts at one request.

Text that was shown cannot be taken back. So after a cut the model is asked to write the same
again and go on; only what lies beyond the shown text is shown, and a reply that differs fails.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

from moot import Context, Exhausted
from moot.kit import delays
from moot_agents.model.completion import Completion, estimate_tokens
from moot_agents.model.errors import ModelError, SmallWindow, cut_by
from moot_agents.prices import Price

if TYPE_CHECKING:
    from moot_agents.model.draft import Draft
    from moot_agents.model.endpoint import Endpoint

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 15.0
_MOST_CUTS = 3  # Unlike a refused request, a reply that is cut short has been paid for.
_TIME_TO_REPORT = 1.0  # A reason that names the endpoint is of more use than "deadline reached".
_START_AGAIN = (
    "Your reply was cut off. Write it again from its start, the same word for word "
    "as far as it got, and then finish it. Add no remark about this."
)


class Exchange:
    """Asks until a reply is whole. `note` takes the attributes of the model's span."""

    def __init__(
        self,
        ctx: Context,
        endpoint: "Endpoint",
        price: Price,
        stream: bool,
        note: Callable[..., None],
    ) -> None:
        self._ctx, self.endpoint, self.stream, self._note = ctx, endpoint, stream, note
        self._price = price
        self._shown: list[str] = []
        self._owed = ""  # what this attempt has still to repeat
        self._blank = True
        self._cuts = 0
        self._usage: Counter[str] = Counter()

    async def run(self, request: dict[str, Any], retry_for: float) -> Completion:
        give_up = 0.0
        for attempt, delay in enumerate(delays(_FIRST_DELAY, _LONGEST_DELAY), 1):
            try:
                return await self._attempt(request)
            except SmallWindow:
                raise
            except ModelError as error:
                give_up = give_up or time.monotonic() + retry_for
                left = min(
                    give_up - time.monotonic(), self._ctx.remaining.seconds - _TIME_TO_REPORT
                )
                wait = max(delay, error.wait)
                if not error.retryable or wait > left or self._cuts == _MOST_CUTS:
                    tries = f", after {attempt} attempts" if error.retryable and attempt > 1 else ""
                    raise ModelError(f"{error}{tries}") from None
                await self._ctx.status(f"Trying the model again in {wait:.1f} s: {error}")
            await asyncio.sleep(wait)
        raise AssertionError("the delays never end")

    async def _attempt(self, request: dict[str, Any]) -> Completion:
        self._owed, self._blank = "".join(self._shown), True
        if self._owed:
            again = [Completion(self._owed).message, {"role": "user", "content": _START_AGAIN}]
            request = {**request, "messages": [*request["messages"], *again]}
        allowed = self._ctx.remaining.tokens
        if (needed := estimate_tokens(request)) > allowed:
            raise Exhausted(
                f"The tokens limit was reached: the next prompt needs about {needed}, "
                f"and {allowed} are left"
            )
        draft = self.endpoint.draft(request)
        try:
            await self._read(draft, allowed)
        except asyncio.CancelledError:
            with suppress(Exhausted):
                await self._charge(draft)
            raise
        except (ModelError, Exhausted) as error:
            await self._charge(draft)
            if not (draft.begun and isinstance(error, ModelError) and error.retryable):
                raise
            if not draft.finish:  # Otherwise only the count of tokens was lost.
                self._cuts += 1
                raise ModelError(f"its reply was cut short: {error}", retryable=True) from None
        else:
            await self._charge(draft)
        if draft.refusal:
            raise ModelError(f"it declined to answer{self.endpoint.quote(draft.refusal)}")
        if cause := cut_by(draft.finish):
            raise ModelError(f"its reply was cut short by {cause}")
        if self._owed.strip():
            raise _differs()
        return draft.completion()

    async def _read(self, draft: "Draft", allowed: int) -> None:
        async with aclosing(self.endpoint.texts(draft)) as texts:
            async for text in texts:
                if self.stream:
                    await self._show(text)
                if not draft.finish and draft.charge(self._price).tokens > allowed:
                    raise Exhausted(
                        f"The tokens limit was reached: {allowed} were left for this reply"
                    )
        if not draft.finish:
            raise ModelError("the stream ended early", retryable=True)

    async def _charge(self, draft: "Draft") -> None:
        self._usage.update(draft.usage)
        self._note(**self._usage, **draft.facts)
        tokens, cost = draft.charge(self._price)
        await self._ctx.spend(tokens=tokens, cost=cost, model=self.endpoint.name)

    async def _show(self, text: str) -> None:
        if self._blank:
            text = text.lstrip()
            self._blank = not text
        repeated, new = text[: len(self._owed)], text[len(self._owed) :]
        if not self._owed.startswith(repeated):
            raise _differs()
        self._owed = self._owed[len(repeated) :]
        if new:
            self._shown.append(new)
            await self._ctx.write(new)


def _differs() -> ModelError:
    return ModelError(
        "its reply was cut short, and it then wrote something other than what was shown"
    )
