"""Writing TOML, in which any text stays text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

PEM = re.compile(r"-----BEGIN CERTIFICATE-----\n[A-Za-z0-9+/=\n]+-----END CERTIFICATE-----\n")
ROWS = ("task.schema.columns", "task.sites", "table.columns")
"""The sections whose tables take one line each."""


def dumps(document: Mapping[str, Any], notes: Mapping[str, str]) -> str:
    """`notes` are comments, by the dotted key that they go above."""
    return "\n".join(_lines(document, (), notes)).strip() + "\n"


def shown(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would obey or a reader would not see."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _lines(table: Mapping[str, Any], path: tuple[str, ...], notes: Mapping[str, str]) -> Iterator[str]:
    def note(*keys: str) -> list[str]:
        return [f"# {line}".rstrip() for line in notes.get(".".join(keys), "").splitlines()]

    def is_section(key: str, value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and not path and all(isinstance(each, dict) for each in value)
        return isinstance(value, dict) and ".".join(path) not in ROWS and ".".join((*path, key)) != "task.schema.label"

    yield from note() if not path else ()
    for key, value in table.items():
        if not is_section(key, value):
            yield from (*note(*path, key), f"{_key(key)} = {_value(value)}")
    for key, value in table.items():
        if is_section(key, value):
            title = ".".join(map(_key, (*path, key)))
            for each in value if isinstance(value, list) else [value]:
                yield from ("", *note(*path, key), f"[[{title}]]" if isinstance(value, list) else f"[{title}]")
                yield from _lines(each, (*path, key), notes)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _text(key)


def _text(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08X}" for each in quoted)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_value(each)}' for key, each in value.items())} }}" if value else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        return f'"""\n{value}"""' if PEM.fullmatch(value) else _text(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)
