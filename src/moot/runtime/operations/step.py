"""`ctx.step`, `ctx.undo` and `retry`: the author's own functions, run once and recorded."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, overload

from moot._utils import backoff
from moot.protocol.codec import digest
from moot.protocol.errors import UsageError
from moot.runtime import keys
from moot.runtime.failures import Exhausted, Failed, Rejected, is_outcome_unknown
from moot.runtime.operations.causes import note_causes_inside
from moot.runtime.operations.recorded import recorded
from moot.runtime.operations.sleep import seconds_of, sleep_for
from moot.runtime.skills import run_any
from moot.runtime.state import RunState, Undo
from moot.telemetry import span

F = TypeVar("F", bound=Callable[..., Any])
Errors = type[BaseException] | tuple[type[BaseException], ...]

_LONGEST_PAUSE = 3600
# The key of the step or undo that is running. Few read their idempotency key, so it is made late.
keyed_by: ContextVar[str] = ContextVar("keyed_by", default="")


class _Policy(NamedTuple):
    attempts: int
    on: Errors
    delay: float


@overload
def retry(
    function: F, /, *, attempts: int = 3, on: Errors = Exception, delay: float | timedelta = 0.5
) -> F: ...


@overload
def retry(
    *, attempts: int = 3, on: Errors = Exception, delay: float | timedelta = 0.5
) -> Callable[[F], F]: ...


def retry(
    function: Callable[..., Any] | None = None,
    /,
    *,
    attempts: int = 3,
    on: Errors = Exception,
    delay: float | timedelta = 0.5,
) -> Any:
    """Mark a function so that `ctx.step` tries it again when it raises. It is a decorator too.

    Each attempt and each pause is recorded, so a restart loses neither, and a long pause suspends
    the task. Outside a step, the function is called just once.

    Args:
        function: The step's function, plain or async.
        attempts: How many times to call it at most.
        on: The exception classes that are worth another attempt. `Rejected`, `Exhausted` and
            an error with an unknown outcome never are.
        delay: The longest first pause. Each pause is twice as long as the last, up to an hour.

    Returns:
        The marked function or, if none was given, a decorator.

    Raises:
        UsageError: An argument is not valid.
    """
    if isinstance(attempts, bool) or not isinstance(attempts, int) or attempts < 1:
        raise UsageError(f"retry: attempts must be a whole number from 1 up, not {attempts!r}")
    kinds = tuple(on) if isinstance(on, tuple | list) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise UsageError(f"retry: on must be an exception class or a tuple of them, not {on!r}")
    try:
        policy = _Policy(attempts, kinds, seconds_of(delay, "retry: delay"))
    except Failed as error:
        raise UsageError(error.reason) from None

    def mark(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise UsageError("retry takes a function, and keywords as in retry(pay, attempts=5)")

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await function(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        marked = wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
        vars(marked)["_moot_retry"] = policy
        return marked

    return mark if function is None else mark(function)


def idempotency_key(run: RunState, key: str, *, for_all_attempts: bool = False) -> str:
    lineage = run.spec.retry
    source = lineage.key_source(run.row.id, key) if lineage else run.row.id
    return digest([source, keys.in_first_attempt(key) if for_all_attempts else key])


def current_idempotency_key(run: RunState) -> str:
    if key := keyed_by.get():
        return idempotency_key(run, key, for_all_attempts=True)
    raise Failed("ctx.idempotency_key can be read only inside a step's function")


async def step(
    run: RunState, name: str, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if not callable(function):
        raise _not_a_function("step", name)

    async def perform(key: str) -> Any:
        token = keyed_by.set(key)
        try:
            with span(f"step {name}"):
                return await _call(run, name, function, args, kwargs)
        except Exception as error:
            note_causes_inside(run.journal, key, error)
            raise
        finally:
            keyed_by.reset(token)

    bound = partial(function, *args, **kwargs)  # Arguments that are not JSON tell branches apart.
    return await recorded(run, "step", name, [args, kwargs], perform, function=bound)


async def undo(
    run: RunState, name: str, function: Callable[..., Any], args: Any, kwargs: Any
) -> None:
    """A rerun does not enter a step that has ended, and so would never meet an undo inside one."""
    if run.replay.tree.current.parent is not None:
        raise Failed(f"ctx.undo({name!r}) was called inside a step; call it after the step")
    if not callable(function):
        raise _not_a_function("undo", name)

    def register(key: str) -> None:
        run.register_undo(Undo(key, partial(_call, run, name, function, args, kwargs)))

    await run.count_step()
    await run.replay.register_undo(name, [args, kwargs], function, register)


def _not_a_function(method: str, name: str) -> Failed:
    return Failed(f"ctx.{method}({name!r}) needs a function, and not its result")


async def _call(
    run: RunState, name: str, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    policy = getattr(inner, "_moot_retry", None)
    if not isinstance(policy, _Policy):
        return await run_any(function, *args, **kwargs)

    async def perform(key: str) -> Any:
        with span(f"attempt {keys.occurrence_of(key)}"):
            return await run_any(function, *args, **kwargs)

    for failures in range(policy.attempts - 1):
        try:
            return await recorded(run, "attempt", name, None, perform)
        except (Exhausted, Rejected):
            raise
        except policy.on as error:
            if is_outcome_unknown(error):
                raise
        pause = backoff.delay(failures, policy.delay, max(policy.delay, _LONGEST_PAUSE))
        await sleep_for(run, pause, f"Waiting to try the step {name!r} again")
    return await recorded(run, "attempt", name, None, perform)
