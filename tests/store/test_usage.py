from contextlib import aclosing
from datetime import date

from moot.protocol.types import TaskState
from moot.store.connect import connect
from moot.store.tasks import Status, TaskRow, Tasks
from moot.store.usage import Charge, QuotaReports, Totals, UsageRow
from moot.trust.callers import Caller

DAY = date(1970, 1, 1)


async def test_totals_count_once_outlive_their_task_and_can_be_renamed(store_url):
    async with aclosing(await connect(store_url)) as database:
        tasks = Tasks(database, "a")
        usage, working = tasks.usage, Status(TaskState.WORKING, 1, "w")
        for user in ("ann", "bob"):
            row = TaskRow(user, Caller("moot", user).owner, "c", TaskState.WORKING, 1, 1, 0, b"{}")
            charge = Charge(user, DAY, "m", 5, 2**53 + 1)
            await usage.charge(user, "of no task", charge)
            for _ in range(2):
                await tasks.create(row, user, working, b"[]", user=user)
                await usage.charge(user, "k", charge)
            await usage.charge(user, "too soon", charge, if_ended=True)
            await tasks.append(user, 1, 1, Status(TaskState.COMPLETED, 1, None), None)
        await tasks.expire(2)
        assert await tasks.get("ann") is None and not await usage.charge_keys("ann")
        for user in ("ann", "bob", "bob", "gone"):
            await usage.rename_user(user, "gone")
        assert set(await usage.rows()) == {
            UsageRow("gone", "a", "", "1970-01-01", 0, 2, 0, 0),
            UsageRow("gone", "a", "m", "1970-01-01", 0, 0, 10, 2**54 + 2),
        }
        assert await usage.by_user(DAY, ["gone", "ann"]) == {"gone": Totals(2, 10, 2**54 + 2)}

        reports = QuotaReports(database)
        for source, tokens in (("a", 7), ("a", 3), ("b", 1)):
            await reports.put(source, {"c": Totals(0, tokens)}, DAY)
        assert await reports.totals(["c"]) == {"c": Totals(0, 8)}
        assert await reports.totals(["c"], but="a") == {"c": Totals(0, 1)}
        await reports.expire(date(1970, 1, 2))
        assert await reports.totals(["c"]) == {}
