"""A user's own task, named as `file.py:function` or `package.module:function`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.learning.task import NodeInfo, Task


def find(name: str) -> Callable[..., object]:
    source, _, attribute = name.rpartition(":")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    function: object = getattr(module, attribute, None)
    if not callable(function):
        raise PhalanxError(f"task.name: {source} has no function {attribute!r}")
    return function


def call(function: Callable[..., object], node: NodeInfo, options: dict[str, Any]) -> Task:
    try:
        inspect.signature(function).bind(node, **options)
    except TypeError as error:
        raise PhalanxError(f"task.options do not fit the task's function: {error}") from None
    task = function(node, **options)
    if not isinstance(task, Task):
        raise PhalanxError(f"the task's function must return a phalanx.Task, not {type(task).__name__}")
    return task


@cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise PhalanxError(f"task.name: there is no file {path}")
    # As under `python file.py`, the file can import its siblings.
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"phalanx_task_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise PhalanxError(f"task.name: {name!r} is neither a .py file nor a module")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module exists, and one of its own imports failed.
        raise PhalanxError(f"task.name: no module named {name!r} is installed") from None
