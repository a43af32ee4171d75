"""The names that agent kinds are written on."""

import subprocess
import sys

import pytest

from moot import kit


def test_every_declared_name_can_be_imported():
    assert [name for name in kit.__all__ if not hasattr(kit, name)] == []


def test_a_name_that_is_not_declared_cannot_be_imported():
    with pytest.raises(ImportError):
        from moot.kit import Settings  # noqa: F401


def test_importing_the_kit_loads_no_other_part_of_moot():
    code = "import sys, moot.kit; print(*(m for m in sys.modules if m.startswith('moot')))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(loaded) == ["moot", "moot._utils", "moot._utils.lazy", "moot.kit"]
