"""`phalanx assemble`: one self-contained run file from the sites' cards."""

import hashlib
import json
import shutil
import tempfile
import tomllib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from phalanx.commands import card as cards
from phalanx.commands import comparison
from phalanx.commands.card import Card
from phalanx.errors import PhalanxError
from phalanx.run import runfile, topology, writing
from phalanx.run.config import MAX_NODES, Run, name_order
from phalanx.run.roster import PeerEntry
from phalanx.run.task_section import Column, Schema, SiteReading
from phalanx.store import files
from phalanx.tables import recipe, reconcile
from phalanx.tables.cells import category
from phalanx.tables.reconcile import Answers, Joint
from phalanx.transport import identity

STEPS = 1000
NOTES = recipe.NOTES | {
    "": (
        "Every site runs this same file, with its keys/ beside it:  phalanx run FILE --as NAME --data ROWS\n"
        "To see that all have the same, compare what `phalanx fingerprint FILE` prints."
    ),
    "task.schema": "Drafted from the cards. It goes into the model's file, and [privacy] does not cover it.",
    "task.sites": "How each site's file differs from the schema.",
}
REDRAFT = "add --redraft for a new schema, with which training starts afresh"


def assemble(paths: Sequence[Path], out: Path, overrides: Sequence[str], answers: Answers, redraft: bool) -> None:
    """If `out` exists it becomes the next revision, which keeps its settings and its schema."""
    everyone = sorted(_read(paths), key=lambda card: name_order(card.name))
    sites, relays = [card for card in everyone if not card.relay], [card for card in everyone if card.relay]
    earlier, before = (_document(out), runfile.load(out)) if out.exists() else ({}, None)
    if before and not before.peers:
        raise PhalanxError(f"{out} already exists and lists no [[peers]]; move it away, or choose another --out")
    document = json.loads(json.dumps(earlier)) or {"seed": 0, "steps": STEPS}
    document |= {"peers": [card.entry() for card in sites], "relays": [card.entry() for card in relays]}
    for entry in document["peers"]:
        entry |= {"fill_in": False} if before and entry["name"] in before.refusers else {}
    if not relays:
        del document["relays"]
    if sites[0].table:
        kept = before.task.table if before and not redraft else None
        private = "privacy" in document or any(each.strip().startswith("privacy") for each in overrides)
        _add_task(document, sites, answers, kept, private)
    else:
        print(*comparison.lines(sites, None), sep="\n")
    for override in overrides:
        runfile._apply(override, document)
    if "name" not in document.get("task", {}):
        raise PhalanxError("these cards describe no sheet, so name the task, as in --set task.name=task.py:build")
    if before and document != earlier and document.get("revision", 0) == before.revision:
        document = {"revision": 0} | document | {"revision": before.revision + 1}
    run = _check(text := writing.dumps(document, NOTES), out)
    if document != earlier:
        if before:
            shutil.copyfile(out, copy := out.with_suffix(f".revision-{before.revision}.toml"))
            print(f"The last revision is now {copy}.")
        with files.replacing(out) as scratch:
            scratch.write_text(text, encoding="utf-8")
    print(f"{'Wrote' if document != earlier else 'Nothing changes in'} {out}, revision {run.revision}.")
    print(f"Its fingerprint is {fingerprint(out)}. Each site can check its copy with `phalanx fingerprint`.")
    print(f"Next, at each site: phalanx run {out.name} --as NAME{' --data FILE' * bool(sites[0].table)}")


def fingerprint(path: Path) -> str:
    """Of what the file says, so that comments, spacing and line endings do not count. 96 bits."""
    run, document = runfile.load(path), _document(path)
    listed = [identity.certificate(each).tbs_certificate_bytes.hex() for each in run.peers + run.relays]
    digest = hashlib.sha256(json.dumps([document, listed], sort_keys=True, default=str).encode()).hexdigest()
    return " ".join(digest[start : start + 4] for start in range(0, 24, 4))


def _document(path: Path) -> dict[str, Any]:
    runfile.load(path)
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def _read(paths: Sequence[Path]) -> list[Card]:
    if len(paths) > MAX_NODES:
        raise PhalanxError(f"a run has at most {MAX_NODES} members")
    found, owners = [], dict[object, Path]()
    for path in dict.fromkeys(paths):
        found.append(card := cards.read(path))
        subject = identity.certificate(PeerEntry(name=card.name, certificate=card.certificate)).subject
        for what, mark in ("name", card.name.lower()), ("certificate", subject), ("address", card.address):
            if mark is not None and (first := owners.setdefault((what, mark), path)) != path:
                raise PhalanxError(f"{first} and {path} have the same {what}; each machine needs its own")
    sites = [card for card in found if not card.relay]
    if len(sites) < 2:
        raise PhalanxError("a run needs the cards of at least two sites that train")
    if not any(card.address for card in found):
        raise PhalanxError(
            "no card has an address; make one site's again with --address, or add `phalanx card --relay`"
        )
    for option, given in (
        ("--data", [bool(card.table) for card in sites]),
        ("--rows", [bool(card.rows) for card in sites]),
    ):
        if any(given) and not all(given):
            raise PhalanxError(f"{sites[given.index(False)].name}'s card was made without {option}, unlike the others")
    return found


def _add_task(
    document: dict[str, Any], sites: list[Card], answers: Answers, kept: Schema | None, private: bool
) -> None:
    tables = {card.name: card.table for card in sites if card.table}
    if kept:  # Its names and its units hold, whichever sites have come or gone.
        answers = _with_earlier(answers, document["task"], kept, tables.keys())
    joint = Joint(tables, {card.name: card.rows or 1 for card in sites}, answers)
    print(*comparison.lines(sites, joint), sep="\n")
    if joint.questions:
        asked = "\n".join(f"  {writing.shown(question)}" for question in joint.questions[: comparison.MOST_LINES])
        raise PhalanxError(f"nothing is written until these are answered:\n{asked}")
    schema = _carry_over(kept, joint.schema(), answers) if kept else joint.schema()
    task, earlier = (
        {"name": "csv", **recipe.task(schema, joint.label, joint.time, joint.event)},
        document.get("task", {}),
    )
    if kept:
        print("The schema is kept, so that training can go on. --redraft would work it out anew.")
    else:
        for key, value in recipe.settings(schema, private).items():
            if key != "steps" or "rounds" not in document:
                document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
    used = {name for column, spec in schema.columns.items() for name in spec.between or [column]}
    readings = {}
    for card in sites:
        own = joint.sites[card.name] | {"lacks": joint.lacks(card.name, sorted(used))}
        if differences := SiteReading.model_validate(card.reading.model_dump() | own).model_dump(exclude_defaults=True):
            readings[card.name] = differences
    document["task"] = earlier | task | {"sites": readings} | {"model": earlier.get("model", task["model"])}
    if not readings:
        del document["task"]["sites"]


def _with_earlier(answers: Answers, task: dict[str, Any], kept: Schema, present: Container[str]) -> Answers:
    """The answers that the last revision shows, and then the new ones."""
    sites = {name: SiteReading(**each) for name, each in task.get("sites", {}).items() if name in present}
    specs = {task["label"]: kept.label, **kept.columns}
    rename = {name: name for name in specs} | {own: name for each in sites.values() for name, own in each.names.items()}
    respell = {(name, old): new for name, spec in specs.items() for old, new in spec.spellings.items()}
    convert = {(site, name): line for site, each in sites.items() for name, line in each.convert.items()}
    return Answers(
        answers.ignore, answers.keep, rename | answers.rename, respell | answers.respell, convert | answers.convert
    )


def _carry_over(kept: Schema, drafted: Schema, answers: Answers) -> Schema:
    """The kept schema, with the new sites' placeholders and spellings. Those change no input's meaning."""

    def merged(name: str, old: Column, new: Column | None) -> Column:
        if new is None:
            return old
        if bool(old.categories) != bool(new.categories) or old.date != new.date:
            raise PhalanxError(f"{name!r} is now another kind of column; {REDRAFT}")
        if not old.date and (abs(new.mean - old.mean) > 3 * old.scale or not 0.2 < new.scale / old.scale < 5):
            raise PhalanxError(f"{name!r} is now {new.mean:g} ± {new.scale:g}, far from the schema; {REDRAFT}")
        spellings = old.spellings | reconcile.spellings(old, new)
        placeholders = list(dict.fromkeys([*old.placeholders, *new.placeholders]))
        return old.model_copy(update={"spellings": spellings, "placeholders": placeholders})

    if set(answers.ignore) & kept.columns.keys():
        raise PhalanxError(f"--ignore would change the schema; {REDRAFT}")
    label = merged("the label", kept.label, drafted.label)
    known = set(map(category, [*(label.categories or ()), *label.spellings]))
    if strangers := [name for name in drafted.label.categories or () if category(name) not in known]:
        raise PhalanxError(f"the label has new classes, {strangers[:6]}; {REDRAFT}")
    columns = {name: merged(name, spec, drafted.columns.get(name)) for name, spec in kept.columns.items()}
    return kept.model_copy(update={"label": label, "columns": columns})


def _check(text: str, out: Path) -> Run:
    """What is written must be what `run` accepts."""
    with tempfile.TemporaryDirectory() as folder:
        (trial := Path(folder) / out.name).write_text(text, encoding="utf-8")
        try:
            topology.build(run := runfile.load(trial))
        except PhalanxError as error:
            raise PhalanxError(str(error).replace(str(trial), str(out))) from None
    return run
