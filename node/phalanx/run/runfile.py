"""Reading a run file: TOML, `--set` overrides, and errors that name their cause."""

import contextlib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from phalanx.errors import PhalanxError, nearest
from phalanx.run.config import Run
from phalanx.run.digest import PLUG_INS
from phalanx.run.fields import Section

MAX_CHARACTERS, MAX_DEPTH = 32_000_000, 32


def load(path: Path, overrides: Sequence[str] = ()) -> Run:
    """Read `path` and apply `section.key=value` overrides. Paths in the result are absolute."""
    document = read(path)
    for override in overrides:
        _apply(override, document)
    if _depth(document) > MAX_DEPTH:
        raise PhalanxError(f"{path} nests its lists or tables more than {MAX_DEPTH} deep")
    folder = path.absolute().parent
    _anchor_python_files(document, folder)
    try:
        return Run.model_validate(document, context={"folder": folder})
    except ValidationError as error:
        problems = dict(_explain(problem) for problem in error.errors())
        raise PhalanxError("\n".join(f"{path}: {key}{text}" for key, text in problems.items())) from None


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise PhalanxError(f"{path} is too long for a run file, which has at most {MAX_CHARACTERS:,} characters")
        return tomllib.loads(text)
    except OSError as error:
        raise PhalanxError(f"cannot read the run file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PhalanxError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise PhalanxError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise PhalanxError(f"{path} nests its lists or tables more than {MAX_DEPTH} deep") from None
    except ValueError:
        raise PhalanxError(f"{path} holds a number of thousands of digits") from None


def _depth(document: dict[str, Any]) -> int:
    depth, level = 0, list[Any]([document])
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    return depth


def _apply(override: str, document: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise PhalanxError(f"--set takes section.key=value, not {override!r}")
    *sections, last = key.strip().split(".")
    for section in sections:
        document = document.setdefault(section, {})
        if not isinstance(document, dict):
            raise PhalanxError(f"--set {key}: {section} is not a section; set it as a whole")
    if not sections and (other := {"steps": "rounds", "rounds": "steps"}.get(last)):
        document.pop(other, None)  # Each takes the place of the other.
    document[last] = text.strip()
    if text.strip() not in ("nan", "inf"):  # TOML takes these for numbers, which no key accepts, and nan is an attack.
        with contextlib.suppress(ValueError, RecursionError):
            document[last] = tomllib.loads(f"value = {text}")["value"]


def _anchor_python_files(document: dict[str, Any], folder: Path) -> None:
    for section, key in PLUG_INS:
        table = document.get(section)
        if isinstance(table, dict) and isinstance(name := table.get(key), str) and ".py:" in name:
            table[key] = str(folder / Path(name).expanduser())


def _keys(section: type[Section], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        name = field.alias or name
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += _keys(kind, f"{prefix}{name}.")
    return keys


def _explain(problem: ErrorDetails) -> tuple[str, str]:
    """One of pydantic's complaints as the key concerned and what to say about it."""
    # Pydantic extends a location with the branch of a union that it tried, which is not a key.
    location = problem["loc"][:2] if problem["loc"][:2] == ("network", "topology") else problem["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if problem["type"] == "extra_forbidden":
        known = _keys(Run)
        misplaced = [name for name in known if name.rpartition(".")[2] == location[-1]]
        return key, f" is not a known key; did you mean {nearest(key, misplaced or known)}?"
    if problem["type"] == "missing":
        return key, " is required"
    if key == "network.topology":
        return key, ' should be a name such as "ring", or a list of edges such as [["a", "b"], ["b", "c"]]'
    if problem["type"] == "model_type":
        return key, f" should be a section, as in [{key}]"
    if isinstance(problem["input"], dict):
        return key, f": {message}" if key else message
    huge = isinstance(problem["input"], int) and problem["input"].bit_length() > 256
    return key, f": {message}" if huge else f" = {problem['input']!r:.200}: {message}"
