"""An ordinary PyTorch loop, made decentralised by the two marked lines. Each site knows five of the ten digits.

phalanx keygen alice && phalanx keygen bob
python train.py alice & python train.py bob
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import phalanx

name = sys.argv[1]
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0
own = ((labels < 5) == (name == "alice")) & ~held_out
loader = DataLoader(TensorDataset(images[own], labels[own]), batch_size=32, shuffle=True)

torch.manual_seed(0)  # Every site must start from the same model.
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

with phalanx.join(Path(__file__).with_name("run.toml"), name=name, model=model) as peer:  # Phalanx
    for _ in range(20):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            peer.exchange()  # Phalanx

print(f"accuracy on all ten digits: {(model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean():.3f}")
