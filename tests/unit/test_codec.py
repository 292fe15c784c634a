import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx.errors import Violation
from phalanx.protocol import wire
from phalanx.protocol.work import Encode, Fork, Step
from phalanx.training import codec
from phalanx.training.feeds import Feeds


class Feed(Feeds):
    def __init__(self, size, exact):
        super().__init__(torch.zeros(size), exact)

    def send(self, model, round):
        return self.encode({("a", None): model}, Step(round, True, 1000))[0]


def receive(replica, parcel):
    *_, frame = map(wire.Reader(Feed(len(replica.vector), exact=False).sizes).read, parcel.messages)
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
    feed, replica, model = Feed(1000, exact=False), codec.Replica(1000), torch.ones(1000)
    for round in range(1000):
        model += 1e-3 * torch.randn(1000)
        receive(replica, feed.send(model, round))
    assert (replica.vector - model).abs().max() < 3e-5


def test_changes_take_about_a_quarter_of_the_bytes():
    feed = Feed(7850, exact=False)
    feed.send(torch.zeros(7850), 0)
    assert sum(map(len, feed.send(torch.randn(7850), 1).messages)) < 0.26 * 4 * 7850


def test_float32_is_exact():
    feed, replica = Feed(300, exact=True), codec.Replica(300)
    for round in range(3):
        receive(replica, feed.send(model := torch.randn(300), round))
        assert torch.equal(replica.vector, model)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_non_finite_model_does_not_spoil_later_ones(poison):
    feed, replica = Feed(300, exact=False), codec.Replica(300)
    for round, model in enumerate([torch.zeros(300), torch.full((300,), poison), torch.ones(300)]):
        receive(replica, feed.send(model, round))
    assert torch.equal(replica.vector, torch.ones(300))


def test_a_new_link_joins_the_shared_frames_from_one_whole_frame():
    feed, steady, new = Feed(300, exact=False), codec.Replica(300), codec.Replica(300)
    for round in range(5):
        receive(steady, feed.send(torch.randn(300), round))
    receive(new, feed.encode_for(Encode("b", "a", whole=True, ticket=0)))
    frame = feed.send(torch.randn(300), 5)
    for replica in (steady, new):
        receive(replica, frame)
    assert torch.equal(new.vector, steady.vector)


def test_a_link_that_lags_catches_up_from_one_change():
    feed, lagging, model = Feed(3000, exact=False), codec.Replica(3000), torch.zeros(3000)
    receive(lagging, feed.send(model, 0))
    feed.fork(Fork("b", "a"))
    for round in range(1, 200):
        shared = feed.send(model.add_(torch.randn(3000)), round)
        if round % 50 == 49:
            receive(lagging, own := feed.encode_for(Encode("b", "a", whole=False, ticket=0)))
            assert len(own.messages[0]) <= len(shared.messages[0]) and (lagging.vector - model).abs().max() < 0.2


def test_the_largest_chunks_fit_in_a_message():
    feed, model = Feed(2**21, exact=False), torch.ones(2**21)
    assert all(
        len(each) < wire.MAX_MESSAGE_BYTES - 1000 for round in (0, 1) for each in feed.send(model, round).messages
    )


@given(st.data())
def test_a_damaged_message_is_a_violation_or_a_frame_of_the_right_size(data):
    message = bytearray(Feed(4, exact=True).send(torch.ones(4), 1).messages[0])
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        read = wire.Reader(Feed(4, exact=True).sizes).read(bytes(message[: data.draw(st.sampled_from([None, 5, -1]))]))
    except Violation:
        return
    assert not hasattr(read, "chunks") or list(map(len, read.chunks)) == [16]
