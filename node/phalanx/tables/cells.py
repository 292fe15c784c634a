"""What the text in a cell means: a number, a category, or nothing."""

import polars as pl

from phalanx.errors import PhalanxError
from phalanx.tables.sheet import Sheet

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "?"]
MISSING_NUMBER = [*MISSING, "none", "-", "–", "—", "."]


def _pattern(point: str, group: str) -> str:
    whole = f"[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{2,3}})*[{group} '][0-9]{{3}}"
    return f"^[+-]?(?:(?:{whole})(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:e[+-]?[0-9]+)?%?$"


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def categories(column: pl.Series) -> pl.Series:
    """Each cell as it is compared: folded, with no closing full stop, and with 1.0 the same as 1."""
    folded = column.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\s\x00]+", " ").str.strip_chars()
    return folded.str.replace(r"(\pL)\.$", "$1").str.replace(r"^(-?\d+)[.,]0{1,2}$", "$1")


class Numbers:
    """Reads the numbers of one sheet, which has one decimal mark throughout."""

    def __init__(self, sheet: Sheet, decimal: str | None, private: bool = False) -> None:
        """If `private`, no row may change how another is read."""
        self.sheet, self._decimal, self._private = sheet, decimal, private
        self._tidied: dict[str, tuple[pl.Series, dict[str, pl.Series]]] = {}

    def share(self, column: pl.Series) -> float:
        """The share of the cells that are not missing which could be numbers."""
        text, fits = self._tidy(column)
        present = len(text) - text.null_count()
        return int((fits["."] | fits[","]).sum()) / present if present else 0.0

    def read(self, column: pl.Series) -> pl.Series:
        """Float64, with null for a missing value. Raises PhalanxError for a cell that is no number."""
        text, fits = self._tidy(column)
        self.sheet.refuse(column, ~(fits["."] | fits[","]), "is not a number")
        point = self._mark(column) if text.str.contains("[.,]").any() else "."
        self.sheet.refuse(column, ~fits[point], f"is not a number with the decimal mark {point!r}, as the rest are")
        if self._private and not self._decimal and point != ("," if self.sheet.separator == ";" else "."):
            doubt = 'reads two ways, and under [privacy] other rows may not settle it; set task.decimal to "." or ","'
            self.sheet.refuse(column, fits["."] & fits[","] & text.str.contains("[.,]"), doubt)
        plain = text.str.replace_all(f"[{',' if point == '.' else '.'} '%]", "").str.replace(",", ".", literal=True)
        values = plain.cast(pl.Float64) / (1 + 99 * text.str.ends_with("%").cast(pl.Float64))
        self.sheet.refuse(column, values.abs() > 1e30, "is too large")
        return values

    def _tidy(self, column: pl.Series) -> tuple[pl.Series, dict[str, pl.Series]]:
        if column.name not in self._tidied:
            text = column.str.to_lowercase()
            if text.str.contains(r"[^0-9.,+-]").any():
                text = text.str.replace_all(r"\s*[$€£¥]\s*", "").str.replace(r"\s+%", "%").str.replace_all(r"\s", " ")
                text = text.str.replace_many(["−", "\N{RIGHT SINGLE QUOTATION MARK}"], ["-", "'"]).str.replace(
                    r"^\((.+)\)$", "-$1"
                )
            text = text.set(text.is_in(MISSING_NUMBER), None)
            fits = {point: text.str.contains(pattern) for point, pattern in PATTERNS.items()}
            self._tidied[column.name] = text, fits
        return self._tidied[column.name]

    def _mark(self, column: pl.Series) -> str:
        """The decimal mark: as the run file says, or as this column's cells show, or else the other columns'."""
        if self._decimal:
            return self._decimal
        if mark := self._shown([column]) or self._shown([each for each in self.sheet.cells if self.share(each) > 0.8]):
            return mark
        text = self._tidy(column)[0]
        if self.sheet.separator == "," and not text.str.contains(",").any():
            return "."
        cause = """could have a decimal mark or a thousands separator; set task.decimal to "." or ",\""""
        self.sheet.refuse(column, text.str.contains("[.,]"), cause)
        raise PhalanxError(cause)

    def _shown(self, columns: list[pl.Series]) -> str | None:
        votes = {".": 0.0, ",": 0.0}
        for column in columns:
            fits = self._tidy(column)[1]
            votes["."] += int((fits["."] & ~fits[","]).sum())
            votes[","] += int((fits[","] & ~fits["."]).sum())
        return max(votes, key=votes.__getitem__) if any(votes.values()) else None
