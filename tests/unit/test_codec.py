import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx.errors import Violation
from phalanx.transport import codec, wire
from phalanx.transport.feed import Feed


def receive(replica, packed):
    reader = wire.Reader(len(replica.vector))
    *_, frame = map(reader.read, packed.messages)
    replica.apply(frame.chunks, full=not frame.base)


@given(st.sampled_from([1, 255, 256, 257, 7850, 65_537, 2**20 + 1]), st.integers(-30, 30), st.integers(0, 99))
def test_replicas_agree_exactly_and_follow_closely(size, exponent, seed):
    generator = torch.Generator().manual_seed(seed)
    encoder, replica, model = codec.Encoder(size, exact=False), codec.Replica(size), torch.zeros(size)
    for _ in range(3):
        model += torch.randn(size, generator=generator) * 2.0**exponent
        change = (model - replica.vector).abs().max()
        chunks, full = encoder.encode(model)
        assert list(map(len, chunks)) == codec.chunk_sizes(size, full)
        replica.apply(chunks, full)
        assert torch.equal(replica.vector, encoder.replica.vector)
        assert (replica.vector - model).abs().max() <= change / 249 + 1e-6 * model.abs().max()


def test_error_does_not_accumulate():
    feed, replica, model = Feed("a", 1000, exact=False), codec.Replica(1000), torch.ones(1000)
    for round in range(1000):
        model += 1e-3 * torch.randn(1000)
        receive(replica, feed.encode(model, round))
    assert (replica.vector - model).abs().max() < 3e-5


def test_changes_take_about_a_quarter_of_the_bytes():
    feed = Feed("node-0", 7850, exact=False)
    feed.encode(torch.zeros(7850), 0)
    assert sum(map(len, feed.encode(torch.randn(7850), 1).messages)) < 0.26 * 4 * 7850


def test_float32_is_exact():
    feed, replica = Feed("a", 300, exact=True), codec.Replica(300)
    for round in range(3):
        receive(replica, feed.encode(model := torch.randn(300), round))
        assert torch.equal(replica.vector, model)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_non_finite_model_does_not_spoil_later_ones(poison):
    feed, replica = Feed("a", 300, exact=False), codec.Replica(300)
    for round, model in enumerate([torch.zeros(300), torch.full((300,), poison), torch.ones(300)]):
        receive(replica, feed.encode(model, round))
    assert torch.equal(replica.vector, torch.ones(300))


def test_a_link_that_lags_catches_up_from_one_snapshot():
    feed, steady, lagging = Feed("a", 300, exact=False), codec.Replica(300), codec.Replica(300)
    for round in range(5):
        feed.publish(frame := feed.encode(torch.randn(300), round))
        receive(steady, frame)
    assert (len(feed.after(3)), feed.after(2)) == (2, None)
    receive(lagging, feed.snapshot())
    frame = feed.encode(torch.randn(300), 5)
    for replica in (steady, lagging):
        receive(replica, frame)
    assert torch.equal(lagging.vector, steady.vector)


@given(st.data())
def test_a_damaged_message_is_a_violation_or_a_frame_of_the_right_size(data):
    message = bytearray(Feed("a", 4, exact=True).encode(torch.ones(4), 1).messages[0])
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        read = wire.Reader(4).read(bytes(message[: data.draw(st.sampled_from([None, 5, -1]))]))
    except Violation:
        return
    assert not hasattr(read, "chunks") or list(map(len, read.chunks)) == [16]
