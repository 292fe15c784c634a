"""Hugging Face's Trainer, made decentralised by the marked line. Needs Phalanx's `huggingface` extra.

for name in alice bob carol; do phalanx keygen $name; done
for name in alice bob carol; do python with_trainer.py $name & done; wait
"""

import sys
from pathlib import Path

from digits import split
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

from phalanx.integrations.huggingface import PhalanxCallback

name = sys.argv[1]
train, test = ([{"pixel_values": image, "labels": label} for image, label in rows] for rows in split(name))

set_seed(0)  # Every site must start from the same model.
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes))

trainer = Trainer(
    model,
    TrainingArguments(
        f"runs/{name}",
        num_train_epochs=20,
        learning_rate=5e-3,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=128,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    ),
    train_dataset=train,
    eval_dataset=test,
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
    callbacks=[PhalanxCallback(Path(__file__).with_name("run.toml"), name)],  # Phalanx
)
trainer.train()
trainer.save_model()
print(f"accuracy on all ten digits: {trainer.evaluate()['eval_accuracy']:.3f}")
