"""`phalanx predict`: scoring a sheet with a saved model."""

from pathlib import Path

from phalanx.commands.models import locate, origin
from phalanx.errors import PhalanxError
from phalanx.run.task_section import Schema


def predict(source: Path, data: Path, decimal: str | None) -> str:
    from safetensors.torch import load_file

    from phalanx.tables import predictions
    from phalanx.tasks import spreadsheet

    metadata = origin(path := locate(source))
    if metadata["task"] != "csv":
        raise PhalanxError(f"{path} is not a model of the csv task; load it with safetensors.torch.load_file")
    if decimal not in (None, ".", ","):
        raise PhalanxError('--decimal is "." or ","')
    schema = Schema.model_validate_json(metadata["schema"])
    model = spreadsheet.model(metadata["model"], schema)
    model.load_state_dict(load_file(path))
    return predictions.predict(model.eval(), schema, data, decimal)
