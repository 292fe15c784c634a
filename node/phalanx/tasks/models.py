"""The built-in models. Each takes the shape of one input and the number of classes."""

import math
from collections.abc import Callable

from torch import nn

from phalanx.errors import PhalanxError

Shape = tuple[int, ...]


def logistic(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def mlp(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 64), nn.ReLU(), nn.Linear(64, classes))


def cnn(shape: Shape, classes: int) -> nn.Module:
    """Six layers: four convolutions and two linear ones."""
    if len(shape) != 3:
        raise PhalanxError("task.model = 'cnn' needs images; use it with digits or mnist")
    channels, height, width = shape
    model = nn.Sequential(
        *_halving_block(channels, 8),
        *_halving_block(8, 16),
        nn.Flatten(),
        nn.Linear(16 * math.ceil(height / 4) * math.ceil(width / 4), 64),
        nn.ReLU(),
        nn.Linear(64, classes),
    )
    # Under torch's default scale the signal fades through six layers, and plain SGD barely starts.
    for layer in list(model)[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return model


def _halving_block(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.ReLU(),
    ]


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {"logistic": logistic, "mlp": mlp, "cnn": cnn}
