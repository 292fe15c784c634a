"""The signed statements of the closing. Each is passed on to every link, so that all sites come to know the same."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from phalanx.errors import Violation
from phalanx.protocol.connections import Connections
from phalanx.protocol.statements import FINAL, Body, Roll, Seal, Signed, Signer, Statement, Vote

B = TypeVar("B", bound=Body)


class Entry(NamedTuple):
    signed: Signed
    statement: Statement


class Board:
    """It holds at most two statements of each kind and number from each member."""

    def __init__(self, name: str, run: str, process: int, signer: Signer, links: Connections) -> None:
        self.two_faced: set[str] = set()
        """The members that have signed two different votes in one ballot. They have no further say."""
        self.changes = 0
        self._name, self._run, self._signer, self._links = name, run, signer, links
        self._processes = {name: f"{process:016x}"}
        self._entries: dict[str, dict[tuple[str, int], list[Entry]]] = {}
        self._known: set[bytes] = set()

    def post(self, body: Body) -> None:
        self._keep(self.sign(body), self._name)

    def sign(self, body: Body) -> Entry:
        statement = Statement(site=self._name, run=self._run, process=self._processes[self._name], body=body)
        return Entry(Signed(text := statement.text(), self._signer.sign(text)), statement)

    def restore(self, signed: Signed) -> None:
        """Take a statement from this site's own receipt."""
        self._keep(Entry(signed, signed.read()), self._name)

    def on_link(self, member: str, process: int) -> None:
        """A member that has restarted begins afresh, but for what it has sealed."""
        self._processes[member], self.changes = f"{process:016x}", self.changes + 1
        slots = self._entries.get(member, {})
        for slot, entries in slots.items():
            if slot[0] != "seal":
                entries[:] = [each for each in entries if each.statement.process == self._processes[member]]
        if all(len(entries) < 2 for slot, entries in slots.items() if slot[0] == "vote"):
            self.two_faced.discard(member)
        self._known = {entry.signed.text for entry in self._all()}
        for entry in self._all():
            self.spread(entry, member)

    def hear(self, member: str, signed: Signed) -> None:
        """Raises Violation: an honest member passes on only what it has checked."""
        if signed.text in self._known:
            return
        statement = signed.read()
        if statement.run != self._run or not self._signer.verify(statement.site, signed):
            raise Violation(f"it sent a statement that {statement.site} did not sign for this run")
        current = statement.process == self._processes.get(statement.site, statement.process)
        if current or (statement.site == member and isinstance(statement.body, Seal)):
            self._keep(Entry(signed, statement), member)

    def spread(self, entry: Entry, member: str) -> None:
        self._links.send(member, entry.signed)

    def entries(self, site: str, kind: str) -> list[Entry]:
        return self._entries.get(site, {}).get((kind, 0), [])

    def said(self, site: str, kind: type[B], number: int = 0) -> B | None:
        entries = self._entries.get(site, {}).get((kind.model_fields["kind"].default, number))
        return body if entries and isinstance(body := entries[0].statement.body, kind) else None

    def latest(self, site: str, kind: type[B]) -> B | None:
        name = kind.model_fields["kind"].default
        numbers = [slot[1] for slot, entries in self._entries.get(site, {}).items() if slot[0] == name and entries]
        return self.said(site, kind, max(numbers, default=0))

    def vote(self, site: str, number: int) -> Vote | None:
        """A site's final vote stands in every ballot that it has no other for."""
        return self.said(site, Vote, number) or self.said(site, Vote, FINAL)

    def seals(self) -> dict[str, dict[str, Entry]]:
        """For each model file, who has signed it."""
        files: dict[str, dict[str, Entry]] = {}
        for site in self._entries:
            for entry in self.entries(site, "seal"):
                assert isinstance(entry.statement.body, Seal)
                files.setdefault(entry.statement.body.model, {}).setdefault(site, entry)
        return files

    def _all(self) -> Iterator[Entry]:
        return (entry for slots in self._entries.values() for entries in slots.values() for entry in entries)

    def _keep(self, entry: Entry, source: str) -> None:
        site, body = entry.statement.site, entry.statement.body
        number = body.number if isinstance(body, Roll | Vote) else 0
        entries = self._entries.setdefault(site, {}).setdefault((body.kind, number), [])
        if len(entries) >= (2 if isinstance(body, Vote | Seal) else 1):
            return
        entries.append(entry)
        self._known.add(entry.signed.text)
        self.changes += 1
        if len(entries) > 1 and isinstance(body, Vote):
            self.two_faced.add(site)
        for member in self._links.open.keys() - {source, site}:
            self.spread(entry, member)
