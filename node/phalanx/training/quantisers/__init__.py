"""The ways to turn a block of changes into whole numbers and one scale."""

from phalanx.training.quantisers.int8 import Int8
from phalanx.training.quantisers.quantiser import Quantiser
from phalanx.training.quantisers.rotated import Rotated

QUANTISERS: dict[str, Quantiser] = {
    "int8": Int8(),
    "int4": Rotated(bits=4, spacing=0.335, keeps=1.0),
    "int2": Rotated(bits=2, spacing=0.996, keeps=1.0),
    "int1": Rotated(bits=1, spacing=1.596, keeps=0.85),
}
