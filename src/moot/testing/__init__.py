"""Runs agents inside a test, which then controls their callers, their clock and their crashes."""

from moot.testing.client import ServedClient
from moot.testing.evals.cases import Case, read_cases
from moot.testing.evals.running import check_case
from moot.testing.fake_model import FakeModel
from moot.testing.fakes import fake_agent
from moot.testing.serving import serve

__all__ = ["Case", "FakeModel", "ServedClient", "check_case", "fake_agent", "read_cases", "serve"]
