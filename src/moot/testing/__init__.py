"""Runs agents inside a test, which then controls their callers, their clock and their crashes."""

from moot.testing.client import ServedClient
from moot.testing.fake_model import FakeModel
from moot.testing.fakes import fake_agent
from moot.testing.serving import serve

__all__ = ["FakeModel", "ServedClient", "fake_agent", "serve"]
