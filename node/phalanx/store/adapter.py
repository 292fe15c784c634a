"""What a model's file must note so that its peft adapter can be exported with neither peft nor the task at hand."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from phalanx.learning.parts import uncompiled

PREFIX = "base_model.model."


def describe(model: nn.Module, saved: Mapping[str, Any]) -> str | None:
    """JSON with the adapter's `config`, and `names`: for each of its tensors, the key in `saved`."""
    adapted: Any = next((each for each in model.modules() if _has_adapter(each)), None)
    if adapted is None:
        return None
    from peft import get_peft_model_state_dict

    name, config = next(iter(adapted.peft_config.items()))
    # Left to decide about the embeddings, peft would look the base model up on the internet.
    tensors = get_peft_model_state_dict(adapted, adapter_name=name, save_embedding_layers=False)
    keys = {each.data_ptr(): key for key, each in saved.items() if isinstance(each, Tensor) and not each.is_sparse}
    if any(each.data_ptr() not in keys for each in tensors.values()):
        return None  # Prompt tuning's adapter is computed from the model's tensors, and is none of them.
    names = {PREFIX + uncompiled(key).removeprefix(PREFIX): keys[each.data_ptr()] for key, each in tensors.items()}
    return json.dumps({"config": config.to_dict() | {"inference_mode": True}, "names": names}, default=_plain)


def _has_adapter(module: nn.Module) -> bool:
    return "_orig_mod" not in module._modules and bool(getattr(module, "peft_config", None))


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
