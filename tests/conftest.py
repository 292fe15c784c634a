import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import pytest
import torch
from hypothesis import settings

from tests.support import Sites

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture
def sites(tmp_path):
    """Call it with names and the top of a run file, to get real keys and free ports."""
    made = []

    def make(names, text="", **options):
        made.append(Sites(tmp_path / f"sites-{len(made)}", names, text, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
