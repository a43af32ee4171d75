"""Names that a package imports on first use, so that a program pays only for what it needs."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def importer(
    package: str, homes: Mapping[str, str], extras: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """A module's `__getattr__`. `homes` gives each name's submodule; `extras`, what it needs."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"{package}.{homes[name]}"), name)
        except ModuleNotFoundError as error:
            if not (extra := (extras or {}).get(homes[name])):
                raise
            advice = f"""run `pip install ".[{extra}]"` in Moot's checkout"""
            raise ImportError(f"{name} needs {error.name}; {advice}") from None

    return find
