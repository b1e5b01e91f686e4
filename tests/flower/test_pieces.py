"""Messages in pieces, with no network."""

import random

import msgspec
import pytest

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.flower.link import pacing, pieces
from fedchi2_flwr.flower.link.pieces import CallAnswer, Inbox, Transfer
from fedchi2_flwr.wire import codec


class Reverser:
    def __init__(self):
        self.messages = []

    def __call__(self, message):
        self.messages.append(message)
        return 2 * message[::-1]


@pytest.mark.parametrize("size", [0, 1, 99, 100, 101, 5000])
def test_whatever_is_lost_or_comes_late_the_message_is_answered_once(size):
    chance = random.Random(size)
    message = chance.randbytes(size)
    transfer, inbox, site = Transfer(message), Inbox(), Reverser()
    calls, reply = [], None
    while reply is None:
        calls.append(transfer.call(chance.choice([7, 100])))
        if chance.random() < 0.3:
            continue
        answer = inbox.answer(calls[-1], site, 0)
        inbox.answer(chance.choice(calls), site, 0)
        if chance.random() > 0.3:
            reply = transfer.take(answer)
    assert (reply, site.messages) == (2 * message[::-1], [message])


@pytest.mark.parametrize("forgotten_at", range(1, 8))
def test_a_node_that_has_dropped_a_message_is_sent_it_again(forgotten_at):
    message = bytes(range(30))
    transfer, inbox = Transfer(message), Inbox()
    for turn in range(20):
        if turn == forgotten_at:
            inbox.forget_stale(now=601)
            assert inbox.size == 0
        if reply := transfer.take(inbox.answer(transfer.call(10), Reverser(), 0)):
            break
    assert reply == 2 * message[::-1]


def test_a_reply_that_says_to_come_back_is_not_repeated():
    inbox = Inbox(is_for_now=lambda reply: reply == b"later")
    replies = iter([b"later", b"hello"])
    for expected in (b"later", b"hello", b"hello"):
        transfer = Transfer(b"request")
        answer = inbox.answer(transfer.call(10), lambda _: next(replies), 0)
        assert transfer.take(answer) == expected


def test_a_damaged_message_is_never_answered():
    call = Transfer(b"abcd").call(10)
    for data in (b"abcx", b"abcde"):
        damaged = msgspec.structs.replace(
            call, piece=msgspec.structs.replace(call.piece, data=data)
        )
        with pytest.raises(MessageError, match="damaged"):
            Inbox().answer(damaged, pytest.fail, 0)


def test_a_node_cannot_claim_more_than_was_sent():
    with pytest.raises(MessageError, match="malformed"):
        Transfer(b"abcd").take(CallAnswer(5, None))


def test_calls_without_data_take_no_place_from_a_message_that_is_arriving(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_HELD", 2)
    inbox = Inbox()
    inbox.answer(Transfer(bytes(1000)).call(10), pytest.fail, 0)
    for number in range(1, 5):
        empty = pieces.Piece(bytes([number]) * 32, size=1000, offset=0, data=b"")
        inbox.answer(pieces.Call(empty, 0, 10), pytest.fail, 0)
    assert inbox.size == 10


def test_unfinished_messages_cannot_fill_a_node(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_HELD", 32)
    inbox = Inbox()
    for number in range(100):
        inbox.answer(Transfer(bytes([number]) * 1000).call(10), pytest.fail, 0)
    assert inbox.size == 32 * 10
    monkeypatch.setattr(pieces, "_MOST_BYTES_HELD", 2000)
    for number in range(100, 110):
        inbox.answer(Transfer(bytes([number]) * 1000).call(900), pytest.fail, 0)
    assert inbox.size == 1800


def test_a_size_above_the_limit_is_refused_before_anything_is_held():
    call = Transfer(b"abcd").call(10)
    huge = msgspec.structs.replace(call, piece=msgspec.structs.replace(call.piece, size=2**30))
    with pytest.raises(MessageError, match="malformed"):
        codec.decode(pieces.CALLS, codec.encode(huge))


@pytest.mark.parametrize("bytes_per_second", [1e3, 1e4, 1e5, 1e6, 1e9])
def test_pieces_settle_at_a_size_that_the_link_carries_within_a_request(bytes_per_second):
    size = pacing.PieceSize()
    for _ in range(10):
        seconds = size.bytes / bytes_per_second
        if seconds > 10:
            size.note_loss(size.bytes)
        else:
            size.note_answer(size.bytes, seconds)
    assert size.bytes == pieces.LARGEST_PIECE or 3 <= size.bytes / bytes_per_second <= 10
