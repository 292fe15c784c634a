import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx.aggregation.adoption import adopt

LIES = st.sampled_from([0.0, 1e3, -3e38, math.inf, math.nan])


@given(st.integers(2, 8), LIES, st.integers(0, 99))
def test_one_liar_leaves_every_value_among_the_honest_ones(honest, lie, seed):
    generator = torch.Generator().manual_seed(seed)
    halves, own = 5 + torch.randn(honest, 50, generator=generator), torch.randn(50, generator=generator)
    adopt(own, [torch.full((50,), lie), *halves])
    assert ((halves.amin(dim=0) <= own) & (own <= halves.amax(dim=0))).all()


@given(LIES)
def test_one_liar_of_two_cannot_push_a_value_past_the_honest_one_or_the_nodes_own(lie):
    own = torch.zeros(3)
    adopt(own, [torch.full((3,), lie), torch.ones(3)])
    assert ((own >= 0) & (own <= 1)).all()
