"""The kinds of value that a run file holds, and the base of its sections."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo


def _beside_run_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path()
    return folder / path.expanduser()


def check_name(name: str) -> str:
    """Names become file names, so they hold nothing that a path or a shell would interpret."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise ValueError("a name is 1 to 63 letters, digits, '.', '_' or '-', and starts with one of the first two")
    return name


def check_address(address: str) -> str:
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("an address looks like host:port or [::1]:port, with a port from 1 to 65535")
    return address


Name = Annotated[str, AfterValidator(check_name)]
Address = Annotated[str, AfterValidator(check_address)]
LocalPath = Annotated[Path, Field(strict=False), AfterValidator(_beside_run_file)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Count = Annotated[int, Field(ge=1, lt=2**48)]
Size = Annotated[float, Field(le=1e9)]
"""It multiplies float32 values, which must have room for the product."""
Edge = Annotated[list[str | int], Field(min_length=2, max_length=2)]
Codec = Literal["int8", "int4", "int2", "int1", "float32"]
Phase = Literal["step", "send", "wait", "mix", "vote", "lend", "sign", "score"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
