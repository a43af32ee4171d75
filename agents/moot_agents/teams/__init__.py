"""Each kind of team is one module with its options and a `run`. They share `team_run.py`."""
