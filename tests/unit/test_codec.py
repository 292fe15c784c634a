import hashlib
import math
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard

from phalanx.errors import Violation
from phalanx.protocol import wire
from phalanx.protocol.lane import Lane
from phalanx.protocol.messages import Frame
from phalanx.protocol.work import Encode, Fork, Step
from phalanx.training.codec import CODECS, Encoder, Layout, Replica
from phalanx.training.feeds import Feeds
from phalanx.training.low_rank import Matrix

FEW_BITS = {"int4": (4, 0.115), "int2": (2, 0.36), "int1": (1, 0.62)}
"""Each with a little more than the least relative error that a uniform grid leaves on normal values."""


class End(Feeds):
    """Either end of a link that carries the frames of "a"."""

    def __init__(self, size, initial=0.0, matrices=()):
        super().__init__(torch.full((size,), initial), Layout(size, size, matrices))

    def send(self, model, round, codec="int8"):
        return self.encode({("a", None): model}, Step(round, True, 1000), codec)[0]

    def receive(self, parcel):
        *_, frame = map(wire.Reader(self.sizes).read, parcel.messages)
        self.apply([frame])
        return self.replicas["a"].vector


def length(parcel):
    return sum(map(len, parcel.messages))


@given(st.sampled_from([1, 255, 256, 257, 7850, 65_537, 2**20 + 1]), st.integers(-30, 30), st.integers(0, 99))
def test_replicas_agree_exactly_and_follow_closely(size, exponent, seed):
    generator, layout = torch.Generator().manual_seed(seed), Layout(size, size)
    encoder, replica, model = Encoder(layout), Replica(layout), torch.zeros(size)
    for _ in range(3):
        model += torch.randn(size, generator=generator) * 2.0**exponent
        change = (model - replica.vector).abs().max()
        chunks, codec = encoder.encode(model, "int8")
        assert list(map(len, chunks)) == layout.chunk_sizes(codec)
        replica.apply(chunks, codec, encoder.sequence)
        assert torch.equal(replica.vector, encoder.replica.vector)
        assert (replica.vector - model).abs().max() <= change / 249 + 1e-6 * model.abs().max()


@given(st.sampled_from([1, 256, 700, 7850]), st.integers(-120, 100), st.lists(st.sampled_from(CODECS), max_size=6))
def test_replicas_agree_exactly_whatever_codecs_follow_each_other(size, exponent, codecs):
    sender, receiver, model = End(size), End(size), torch.zeros(size)
    for round, codec in enumerate(codecs):
        model += torch.randn(size) * 2.0**exponent
        replica = receiver.receive(sender.send(model, round, codec))
        assert replica.equal(sender.sent()["a"]) and replica.isfinite().all()


@pytest.mark.parametrize("codec", FEW_BITS)
def test_few_bits_come_near_the_least_error_even_on_heavy_tails(codec):
    size, (bits, error) = 2**20 + 300, FEW_BITS[codec]
    sender, model = End(size), torch.randn(size) * torch.randn(size).exp()
    parcel = sender.send(model, 0, codec)
    assert End(size).receive(parcel).dist(model) < error * model.norm()
    assert length(parcel) < size * (bits + 0.07) / 8


@pytest.mark.parametrize("codec", FEW_BITS)
def test_a_replica_is_what_the_wire_contract_gives_in_whole_numbers(codec):
    """Whatever precision products run at, so that no processor or device can get another result."""
    bits, start = FEW_BITS[codec][0], torch.randn(2560)
    encoder = Encoder(Layout(2560, 2560), start=start)
    with torch.autocast("cpu"):
        [chunk], _ = encoder.encode(torch.randn(2560), codec)
    packed = np.frombuffer(chunk[:-20], np.uint8).reshape(10, -1).astype(np.int64)
    codes = np.hstack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)])
    scales = (np.frombuffer(chunk[-20:], "<u2").astype(np.uint32) << 16).view(np.float32)
    flips = np.unpackbits(np.frombuffer(hashlib.sha256(bytes([1, *[0] * 7])).digest(), np.uint8)).astype(np.int64)
    change = (2 * codes - 2**bits + 1) @ hadamard(256) * (1 - 2 * flips) * scales[:, None].astype(np.float64)
    assert (change == change.astype(np.float32)).all()
    assert encoder.replica.vector.equal(start + torch.from_numpy(change).float().flatten())


def test_large_buffers_do_not_blur_the_parameters_of_other_blocks_and_keep_eight_bits():
    model = torch.cat([torch.randn(512), 1e4 * torch.rand(300)])
    encoder = Encoder(Layout(812, 512), start=torch.zeros(812))
    encoder.encode(model, "int1")
    error = (encoder.replica.vector - model).abs()
    assert error[:512].max() < 5 and error[512:].max() < 1e4 / 249


@pytest.mark.parametrize(("codec", "bound"), [("int8", 3e-5), ("int1", 4e-3)])
def test_error_does_not_accumulate(codec, bound):
    sender, receiver, model = End(1000), End(1000), torch.ones(1000)
    for round in range(1000):
        model += 1e-3 * torch.randn(1000)
        replica = receiver.receive(sender.send(model, round, codec))
    assert (replica - model).abs().max() < bound


def test_a_fresh_run_starts_with_a_change_and_a_resumed_one_with_a_whole_frame():
    model = 3 + torch.randn(7850)
    fresh, resumed = (End(7850, initial=3.0).send(model, round) for round in (0, 5))
    assert length(fresh) < 0.26 * 4 * 7850 and End(7850, initial=3.0).receive(fresh).dist(model, math.inf) < 0.03
    assert End(7850).receive(resumed).equal(model)


@pytest.mark.parametrize("same", [True, False])
def test_only_a_member_with_the_same_initial_bits_gets_a_change_from_them(same):
    lane = Lane("b", "a", 4, count(), same_initial=same)
    lane.publish(End(300).send(torch.ones(300), 0))
    assert (len(lane.queue), lane.request(0.0)) == ((1, None) if same else (0, Encode("b", "a", True, 0)))


def test_float32_is_exact():
    sender, receiver = End(300), End(300)
    for round in range(3):
        assert receiver.receive(sender.send(model := torch.randn(300), round, "float32")).equal(model)


@pytest.mark.parametrize("codec", ["int8", "int2"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_non_finite_model_does_not_spoil_later_ones(poison, codec):
    sender, receiver = End(512), End(512)
    for round, model in enumerate([torch.zeros(512), torch.full((512,), poison), torch.ones(512)]):
        replica = receiver.receive(sender.send(model, round, codec))
    assert replica.equal(torch.ones(512))


@pytest.mark.parametrize("codec", ["int8", "int2"])
def test_a_new_link_joins_the_shared_frames_from_one_whole_frame(codec):
    sender, steady, new = End(300), End(300), End(300, initial=1.0)
    for round in range(5):
        steady.receive(sender.send(torch.randn(300), round, codec))
    new.receive(sender.encode_for(Encode("b", "a", whole=True, ticket=0)))
    parcel = sender.send(torch.randn(300), 5, codec)
    assert new.receive(parcel).equal(steady.receive(parcel))


def test_a_link_that_lags_catches_up_from_one_change():
    sender, lagging, model = End(3000), End(3000), torch.zeros(3000)
    lagging.receive(sender.send(model, 0))
    sender.fork(Fork("b", "a"))
    for round in range(1, 200):
        shared = sender.send(model.add_(torch.randn(3000)), round)
        if round % 50 == 49:
            replica = lagging.receive(own := sender.encode_for(Encode("b", "a", whole=False, ticket=0)))
            assert length(own) <= length(shared) and (replica - model).abs().max() < 0.2


def test_the_largest_chunks_fit_in_a_message():
    parcels = [End(2**21).send(torch.ones(2**21), 0, codec) for codec in ("int8", "float32")]
    room = wire.MAX_MESSAGE_BYTES - wire.MAX_MOMENT_BYTES - 1000
    assert all(len(each) < room for parcel in parcels for each in parcel.messages)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (Frame("a", 0, 1, 0, 9, [bytes(66)], "int3"), "unknown codec"),
        (Frame("a", 0, 1, 0, 9, [bytes(66)], "int1"), "66 bytes, not 34"),
        (Frame("a", 0, 2, 1, 9, [bytes(1024)], "float32"), "cannot build on"),
        (Frame("a", 0, 1, 0, 9, [bytes(66)], "int2", bytes(5)), "second moment had 5 bytes"),
    ],
)
def test_a_frame_must_fit_the_codec_that_it_names(frame, cause):
    with pytest.raises(Violation, match=cause):
        wire.Reader(End(256).sizes).read(*wire.pack_frame(frame))


@given(st.data())
def test_a_damaged_message_is_a_violation_or_a_frame_of_the_right_size(data):
    message = bytearray(End(4).send(torch.ones(4), 1).messages[0])
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        read = wire.Reader(End(4).sizes).read(bytes(message[: data.draw(st.sampled_from([None, 5, -1]))]))
    except Violation:
        return
    assert not hasattr(read, "chunks") or list(map(len, read.chunks)) == [16]


MATRICES = Matrix(7, 300, 250), Matrix(75_007, 200, 900)
AROUND_MATRICES = 256_000


def of_rank(rank, generator):
    model = torch.randn(AROUND_MATRICES, generator=generator)
    for each in MATRICES:
        left, right = (torch.randn(side, rank, generator=generator) for side in (each.rows, each.columns))
        each.within(model).copy_(left @ right.T / rank**0.5)
    return model


@given(st.integers(-140, 120), st.lists(st.sampled_from([1, 4, 200]), min_size=1, max_size=3), st.integers(0, 99))
def test_replicas_agree_exactly_whether_or_not_a_change_has_low_rank(exponent, ranks, seed):
    sender, receiver = (End(AROUND_MATRICES, matrices=MATRICES) for _ in range(2))
    model, generator = torch.zeros(AROUND_MATRICES), torch.Generator().manual_seed(seed)
    for round, rank in enumerate(ranks):
        model += of_rank(rank, generator) * 2.0**exponent
        replica = receiver.receive(sender.send(model, round, "int1"))
        assert replica.equal(sender.sent()["a"]) and replica.isfinite().all()


@pytest.mark.parametrize(("rank", "bits", "error"), [(4, 0.3, 0.25), (200, 1.07, 0.62)])
def test_one_bit_gives_way_to_factors_only_where_they_miss_less(rank, bits, error):
    model = of_rank(rank, torch.Generator().manual_seed(0))
    parcel = End(AROUND_MATRICES, matrices=MATRICES).send(model, 0, "int1")
    assert End(AROUND_MATRICES, matrices=MATRICES).receive(parcel).dist(model) < error * model.norm()
    assert length(parcel) < AROUND_MATRICES * bits / 8


def test_the_product_of_the_factors_is_exact():
    matrix, vector = Matrix(0, 1200, 1100), torch.zeros(1200 * 1100)
    data, _ = matrix.fit(torch.randn(1200, 40) @ torch.randn(40, 1100), 1)
    matrix.add(data, vector)
    weights, packed = np.split(np.frombuffer(data[1:], np.uint8).astype(np.int64), [matrix.rank])
    whole = (2 * np.stack([packed % 16, packed // 16], axis=1).reshape(-1, matrix.rank) - 15) * weights
    expected = whole[:1200] @ whole[1200:].T * 2.0 ** int.from_bytes(data[:1], signed=True)
    assert matrix.rank == 32 and weights.max() <= 16 and np.array_equal(matrix.within(vector).numpy(), expected)
