"""Lightning, made decentralised by the marked line. Needs Phalanx's `lightning` extra.

for name in alice bob carol; do phalanx keygen $name; done
for name in alice bob carol; do python with_lightning.py $name & done; wait
"""

import sys
from pathlib import Path

import lightning
import torch
from digits import split
from torch import nn
from torch.utils.data import DataLoader

from phalanx.integrations.lightning import PhalanxCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, index):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(dim=1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 5e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


name = sys.argv[1]
train, test = split(name)

lightning.seed_everything(0)  # Every site must start from the same model.
model = Classifier()
trainer = lightning.Trainer(
    max_epochs=20,
    default_root_dir=f"runs/{name}",
    logger=False,
    enable_progress_bar=False,
    callbacks=[PhalanxCallback(Path(__file__).with_name("run.toml"), name)],  # Phalanx
)
trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(test, 128))
print(f"accuracy on all ten digits: {trainer.callback_metrics['accuracy']:.3f}")
