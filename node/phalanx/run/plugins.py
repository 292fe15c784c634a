"""A user's own task, rule or attack, named as `file.py:attribute` or `package.module:attribute`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from phalanx.errors import PhalanxError, unknown

T = TypeVar("T")


def find(key: str, name: str) -> Callable[..., Any]:
    """What `name` refers to. `key` is where the run file says so, for error messages."""
    source, _, attribute = name.rpartition(":")
    module = _import_file(key, Path(source)) if source.endswith(".py") else _import_module(key, source)
    function: object = getattr(module, attribute, None)
    if not callable(function):
        raise PhalanxError(f"{key}: {source} has no function or class {attribute!r}")
    return function


def choose(key: str, name: str, registry: Mapping[str, T]) -> T | Callable[..., Any]:
    """The registry's entry for `name`, or the user's own."""
    if ":" in name:
        return find(key, name)
    if name not in registry:
        raise unknown(key, name, registry)
    return registry[name]


def _import_file(key: str, path: Path) -> ModuleType:
    if not path.is_file():
        raise PhalanxError(f"{key}: there is no file {path}")
    return _execute(path)


@cache
def _execute(path: Path) -> ModuleType:
    # As under `python file.py`, the file can import its siblings.
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"phalanx_task_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(key: str, name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise PhalanxError(f"{key}: {name!r} is neither a .py file nor a module")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module exists, and one of its own imports failed.
        raise PhalanxError(f"{key}: no module named {name!r} is installed") from None
