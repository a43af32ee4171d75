from tests.chaos.drive import drive


async def test_a_short_run_of_chaos_loses_nothing(tmp_path, own_postgres):
    quick = {"lease": 2, "registration_lease": 2, "grace": 1}  # `make chaos` has the defaults.
    run = await drive(tmp_path, own_postgres, tasks=140, seed=3, at_once=10, **quick)
    assert run.problems == []
    assert len(run.faults.made) >= 5, "the work must last long enough to meet the faults"
