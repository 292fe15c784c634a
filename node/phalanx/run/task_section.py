"""The run file's [task] section, with the csv task's schema."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from phalanx.run.fields import LocalPath, Section

LARGEST = 1e30
Figure = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Share = Annotated[float, Field(ge=0, le=1)]
Pair = Annotated[list[Figure], Field(min_length=2, max_length=2)]


class Column(Section):
    """A categorical column lists its `categories`. Any other is a number or a date."""

    categories: list[str] | None = Field(default=None, min_length=1)
    """The values that it can take. Letter case and spacing do not count."""
    shares: list[Share] | None = None
    """About how common each category is. A label's shares show whether it is rare."""
    other: bool = False
    """Adds an input for all categories that are not listed. Without it they count as missing."""
    spellings: dict[str, str] = {}
    """From another spelling to the listed category that it means."""
    mean: float = 0.0
    """Subtracted from a number. A date is a number of years."""
    scale: float = Field(default=1.0, gt=0)
    """What the number is then divided by."""
    missing: bool = False
    """Adds an input that flags an empty cell."""
    range: Pair | None = None
    """Where nearly all values lie. Left out: within three times a stated `scale` of the mean."""
    knots: list[Figure] = Field(default=[], max_length=64)
    """Rising values between which the auto model gives the number a slope of its own."""
    placeholders: list[float | str] = []
    """Numbers and words that stand for a missing number, such as 9999."""
    date: bool = False
    """Whether it is a date. It gives the year, the season, the weekday and the time of day."""
    between: list[str] | None = Field(default=None, min_length=2, max_length=2)
    """Two columns of dates. This one is then not in the file, and is the days from the first to the second."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.shares is not None and len(self.shares) != len(self.categories or ()):
            raise ValueError("`shares` has one number for each of the `categories`")
        if strangers := set(self.spellings.values()) - set(self.categories or ()):
            raise ValueError(f"`spellings` leads to {min(strangers)!r}, which is not among the `categories`")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("`range` is a low value and then a higher one")
        if self.knots != sorted(set(self.knots)):
            raise ValueError("`knots` must rise")
        return self


class Schema(Section):
    label: Column
    """The column to predict: classes if it lists `categories`, otherwise a number."""
    columns: dict[str, Column] = Field(min_length=1)
    """The columns to learn from, by name. Others in the file are ignored."""
    rows: int = Field(default=1000, ge=1, lt=2**50)
    """About how many rows all sites hold together. The model's size and its penalties follow from it."""


class Reading(Section):
    """What a file may leave in doubt."""

    encoding: str | None = None
    """csv: the encoding of a text file that is not UTF-8 and has no byte-order mark, such as "windows-1252"."""
    decimal: Literal[".", ","] | None = None
    """csv: the decimal mark, for a file that leaves it in doubt."""
    dates: Literal["dmy", "mdy"] | None = None
    """csv: whether the day or the month comes first, for a file that leaves it in doubt."""
    missing: list[str] = []
    """csv: more cells that stand for a missing value, in any column."""
    header: list[str] | None = None
    """csv: the columns' names, for a file with no header. With [] they are "column 1", "column 2" and so on."""
    worksheet: str | None = None
    """csv: the sheet of a workbook. Left out: the one that has the columns."""


class SiteReading(Reading):
    """How one site's file differs from the schema."""

    names: dict[str, str] = {}
    """From a column's name in the schema to its name in this site's file."""
    lacks: list[str] = []
    """Columns that the file does not have, which count as missing."""
    convert: dict[str, Pair] = {}
    """For a column in other units: the factor, and then the offset, that bring it to the schema's."""


class TaskSection(Reading):
    name: str = "digits"
    """digits, iris, wine, mnist, csv, "file.py:function" or "package.module:function"."""
    model: Literal["logistic", "mlp", "cnn", "auto", "linear"] = "logistic"
    """For the built-in tasks and csv. auto and linear are for csv alone, and tune themselves."""
    data: LocalPath | None = None
    """mnist: a folder of the four IDX files, fetched if left out. csv: a file, where {name} is the node's name."""
    partition: Literal["iid", "sorted", "shards", "dirichlet"] = "iid"
    """How one data set is shared out among the nodes."""
    alpha: float = Field(default=0.3, gt=0)
    """The dirichlet partition's concentration. Smaller is more skewed."""
    options: dict[str, Any] = {}
    """Keyword arguments for your own function."""
    label: str | None = None
    """csv: the column to predict."""
    time: str | None = None
    """csv: the column of times to the event or to the end of follow-up. It makes a survival model."""
    event: str | None = None
    """csv with `time`: the label's value that means the event. Left out: yes, 1, dead and their like."""
    threshold: float | None = Field(default=None, gt=0, lt=1)
    """csv with two classes: the probability above which a rare one, or else the second, is predicted."""
    target: Literal["class", "number"] | None = None
    """csv with no schema: what the label is. Left out, whole numbers with up to 10 values are classes."""
    ignore: list[str] = []
    """csv with no schema: columns to leave out."""
    table: Schema | None = Field(default=None, alias="schema")
    """csv: the columns and classes that all sites agree on."""
    sites: dict[str, SiteReading] = {}
    """csv: by a site's name, how its file differs. `assemble` writes it."""

    def reading(self, site: str | None = None) -> SiteReading:
        """What this section says of all files, overruled by what it says of this site's."""
        own = self.sites.get(site or "", SiteReading()).model_dump(exclude_defaults=True)
        missing = [*self.missing, *own.get("missing", ())]
        return SiteReading.model_validate(
            self.model_dump(include=set(Reading.model_fields)) | own | {"missing": missing}
        )
