"""What only a GPU can show. On a machine with one, every other test that leaves the device to Phalanx uses it too."""

import pytest
import torch

from phalanx.training.codec import CODECS, Encoder, Layout, Replica
from phalanx.training.low_rank import Matrix

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize("sender", ["cpu", "cuda"])
@pytest.mark.parametrize("matrices", [(), (Matrix(300, 1024, 1024),)])
@pytest.mark.parametrize("codec", CODECS)
def test_replicas_are_the_same_bits_on_a_gpu_and_a_cpu(codec, matrices, sender, precision):
    size, used = 2**20 + 700, set()
    layout, model = Layout(size, size, matrices), torch.zeros(size)
    encoder = Encoder(layout, torch.device(sender), model)
    replicas = [Replica(layout, torch.device(each)) for each in ("cpu", "cuda")]
    torch.set_float32_matmul_precision(precision)
    try:
        for _ in range(5):
            model += 0.01 * torch.randn(size)
            model[300 : 300 + 2**20] += (torch.randn(1024, 3) @ torch.randn(3, 1024)).flatten()
            chunks, sent_as = encoder.encode(model.to(sender), codec)
            used.add(sent_as)
            for replica in replicas:
                replica.apply(chunks, sent_as, encoder.sequence)
                assert replica.vector.cpu().equal(encoder.replica.vector.cpu())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert ("low-rank" if matrices and codec == "int1" else codec) in used
    assert replicas[0].vector.dist(model) < 0.5 * model.norm()
