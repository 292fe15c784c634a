"""Prints docs/reference.md, from the run file's schema and the commands' own help."""

import ast
import inspect
import json
from itertools import pairwise
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from typer.main import get_command

from phalanx.run import config, fields, roster, task_section
from phalanx_cluster import cli

SECTIONS: dict[str, type[fields.Section]] = {
    "Top level": config.Run,
    "[task]": task_section.TaskSection,
    "[task], and an entry of [task.sites]: how a file is read": task_section.Reading,
    "An entry of [task.sites]": task_section.SiteReading,
    "[task.schema]": task_section.Schema,
    "A column of the schema": task_section.Column,
    "[network]": config.Network,
    "[training]": config.Training,
    "An entry of training.cadence": config.Choice,
    "[aggregation]": config.Aggregation,
    "[fill_in]": config.FillIn,
    "[privacy], which turns DP-SGD on": config.Privacy,
    "[checkpoint]": config.Checkpoints,
    "[telemetry]": config.Telemetry,
    "[[peers]]": roster.PeerEntry,
    "[[relays]], machines that carry links and do not train": roster.RelayEntry,
    "[attack], for cluster and simulate": config.Attack,
    "[[faults]], for cluster and simulate": config.Fault,
}


def meanings(section: type[fields.Section]) -> dict[str, str]:
    found = {}
    for statements in pairwise(ast.parse(inspect.getsource(section)).body[0].body):  # type: ignore[attr-defined]
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text.strip()
    return found


def row(key: str, field: FieldInfo, meaning: str) -> str:
    default = "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
    kinds = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    choices = "".join(f" One of {', '.join(f'`{choice}`' for choice in get_args(kind))}." for kind in kinds)
    return f"| `{field.alias or key}` | {default} | {meaning}{choices} |"


print("# Reference\n\n`make reference` writes this page from the code.\n\n## The run file\n")
print("Paths are relative to the file. `--set section.key=value` overrides a key with a TOML value or a bare string.")
for title, section in SECTIONS.items():
    print(f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for key, meaning in meanings(section).items():
        print(row(key, section.model_fields[key], meaning))
print("\n## Commands")
for name, command in sorted(get_command(cli.app).commands.items()):  # type: ignore[attr-defined]
    print(f"\n### phalanx {name}\n\n{command.help}\n\n| Argument | Meaning |\n|---|---|")
    for each in command.params:
        word = each.opts[0] if each.opts[0].startswith("-") else each.metavar or each.name.upper()
        print(f"| `{word.replace('|', ' or ')}` | {each.help} |")
