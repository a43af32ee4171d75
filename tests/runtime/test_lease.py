"""A worker's lease, beside the clock that its store goes by."""

import time
from types import SimpleNamespace

from moot.runtime.scheduling import lease as leasing
from moot.settings import Settings
from moot.store.leases import Leases
from moot.store.thread import store_thread
from tests.support.waiting import eventually


async def test_a_lease_runs_out_while_its_host_is_asleep(tmp_path, monkeypatch):
    settings = Settings(state=str(tmp_path))
    async with store_thread(settings.store_url("agent")) as thread:
        lease = leasing.Lease(thread, lambda store: Leases(store, "agent", "1", "one"), settings)
        await lease.take()
        assert lease.is_valid
        woken = SimpleNamespace(monotonic=time.monotonic, time=lambda: time.time() + 3600)
        monkeypatch.setattr(leasing, "time", woken)
        await eventually(lambda: lease.lapses == 1 and lease.is_valid)
        assert not lease.may_judge_others  # Its neighbours slept too, and have yet to renew.
        await lease.end()
