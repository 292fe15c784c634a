"""Exporting only what was trained."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForSequenceClassification

from phalanx import NodeInfo, PhalanxError, Task
from phalanx.commands import models
from phalanx.learning import algorithms
from phalanx.run.config import Training
from phalanx.store import model_file
from tests.user_tasks import Tied, tokens


def finished(task, folder):
    learner = algorithms.create(task, Training(lr=1.0), [0])
    for round in range(5):
        learner.step(round)
        learner.model.copy_(learner.half)
    model_file.write(folder / "model.safetensors", learner, {"run": "test"})
    return folder


def base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=9, initializer_range=0.5, **sizes))


def test_peft_loads_an_exported_adapter(tmp_path):
    words = torch.randint(9, (64, 5))
    model = get_peft_model(base(), LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
    source = finished(Task(model, StackDataset(input_ids=words, labels=words[:, 0] % 2)), tmp_path)

    _, weights = models.export_adapter(source, None, tmp_path / "adapter")
    assert len(load_file(weights)) == 2 * 2 + 2
    loaded = PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert loaded(words).logits.equal(model.cpu().eval()(words).logits)
    assert not loaded(words).logits.allclose(base().eval()(words).logits, atol=0.01)
    with pytest.raises(PhalanxError, match="already exists"):
        models.export_adapter(source, None, tmp_path / "adapter")


def test_the_trained_part_of_any_model_lacks_only_what_is_frozen(tmp_path):
    source = finished(tokens(NodeInfo("a", 0, 1)), tmp_path)
    with pytest.raises(PhalanxError, match="no peft adapter; --trained"):
        models.export_adapter(source, None, tmp_path / "adapter")
    models.export(source, None, tmp_path / "trained.safetensors", trained=True)
    lacking = Tied().load_state_dict(load_file(tmp_path / "trained.safetensors"), strict=False).missing_keys
    assert lacking == ["frozen.weight", "frozen.bias"]
