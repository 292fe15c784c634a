"""The run file's [task] section, with the csv task's schema."""

from typing import Any, Literal

from pydantic import Field

from phalanx.run.fields import LocalPath, Section


class Column(Section):
    """A categorical column lists its `categories`. Any other is a number."""

    categories: list[str] | None = Field(default=None, min_length=1)
    """The values that it can take. Letter case and spacing do not count."""
    mean: float = 0.0
    """Subtracted from a number."""
    scale: float = Field(default=1.0, gt=0)
    """What the number is then divided by."""
    missing: bool = False
    """Adds an input that flags an empty cell."""


class Schema(Section):
    label: Column
    """The column to predict: classes if it lists `categories`, otherwise a number."""
    columns: dict[str, Column] = Field(min_length=1)
    """The columns to learn from, by name. Others in the file are ignored."""


class TaskSection(Section):
    name: str = "digits"
    """digits, iris, wine, mnist, csv, "file.py:function" or "package.module:function"."""
    model: Literal["logistic", "mlp", "cnn"] = "logistic"
    """For the built-in tasks and csv."""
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
    target: Literal["class", "number"] | None = None
    """csv with no schema: what the label is. Left out, whole numbers with up to 10 values are classes."""
    ignore: list[str] = []
    """csv with no schema: columns to leave out."""
    decimal: Literal[".", ","] | None = None
    """csv: the decimal mark, for a file that leaves it in doubt."""
    table: Schema | None = Field(default=None, alias="schema")
    """csv: the columns and classes that all sites agree on."""
