import hashlib
import hmac
import itertools
import random

import numpy as np
import pytest
from Crypto.Cipher import AES, ChaCha20_Poly1305
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedchi2_flwr import research
from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.secagg import fixedpoint, graph, primitives, shamir, wide
from fedchi2_flwr.secagg.vectors import BLOCK, Layout, Vectors, apply_masks

KEY = bytes(range(32))


def test_x25519_matches_rfc_7748():
    alice = primitives.private_key(
        bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    )
    bob = bytes.fromhex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    shared = "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    assert primitives.agree(alice, bob).hex() == shared


@pytest.mark.parametrize("public", [bytes(32), bytes(31), bytes(33)])
def test_low_order_and_malformed_public_keys_are_refused(public):
    with pytest.raises(MessageError):
        primitives.agree(primitives.private_key(KEY), public)


def test_derivation_is_hkdf_as_in_rfc_5869():
    salt = primitives.session_salt(7, bytes(16))
    extracted = hmac.digest(b"fedchi2/3/7/" + bytes(16), KEY, "sha256")
    expected = hmac.digest(extracted, b"pair-mask/0/3/12\x01", hashlib.sha256)
    assert primitives.derive(KEY, salt, primitives.Use.PAIR_MASK, 0, 3, 12) == expected


def test_keystream_matches_rfc_8439():
    assert (
        primitives.keystream(bytes(32)).update(bytes(16)).hex()
        == "76b8e0ada0f13d90405d6ae55386bd28"
    )


def test_boxes_match_another_library_and_resist_tampering():
    box = primitives.encrypt(KEY, b"share")
    assert box == b"".join(
        ChaCha20_Poly1305.new(key=KEY, nonce=bytes(12)).encrypt_and_digest(b"share")
    )
    with pytest.raises(MessageError):
        primitives.decrypt(KEY, bytes([box[0] ^ 1]) + box[1:])


@pytest.mark.parametrize("gcm", [False, True])
def test_on_any_processor_a_mask_is_one_unbroken_stream_across_blocks_and_rings(gcm, monkeypatch):
    monkeypatch.setattr(primitives, "_gcm_is_faster", lambda: gcm)
    vectors = Vectors.zeros(Layout(BLOCK + 3, BLOCK + 5))
    apply_masks(vectors, [KEY])
    stream = AES.new(KEY[:24], AES.MODE_CTR, nonce=KEY[24:], initial_value=2).encrypt(
        bytes(vectors.layout.bytes)
    )
    parts = [vectors.plain, vectors.sealed[:, :BLOCK], vectors.sealed[:, BLOCK:]]
    assert b"".join(part.tobytes() for part in parts) == stream


EDGES = st.sampled_from([0, 1, -1, 2**32, 2**64 - 1, 2**64, 2**127 - 1, -(2**127)])
WIDE = st.lists(
    st.tuples(*[EDGES | st.integers(-(2**127), 2**127 - 1)] * 2), min_size=2, max_size=9
)


@given(WIDE)
def test_wide_arithmetic_matches_python_integers(pairs):
    x, y = (np.array(side, object) for side in zip(*pairs, strict=True))
    a, b = wide.from_integers(x), wide.from_integers(y)
    for actual, expected in [
        (wide.add_to(a.copy(), b), x + y),
        (wide.subtract_from(a.copy(), b), x - y),
        (wide.multiply(a, b), x * y),
        (wide.segment_sums(a, np.array([0, 1])), [x[0], sum(x[1:])]),
    ]:
        assert list(wide.to_integers(actual)) == [(v + 2**127) % 2**128 - 2**127 for v in expected]


def test_any_threshold_of_shares_recovers_the_secret_and_fewer_do_not():
    secret = shamir.random_secret()
    shares = dict(enumerate(shamir.split(secret, 7, 4), 1))
    for size in (3, 4, 5):
        for points in itertools.combinations(shares, size):
            assert (shamir.combine(points, [shares[p] for p in points]) == secret) == (size >= 4)


def test_a_share_of_a_fixed_secret_is_uniform():
    share = np.frombuffer(shamir.split(bytes(200_000), 3, 2)[0], "<u2")
    assert stats.kstest(share / shamir.PRIME, "uniform").pvalue > 1e-9


@pytest.mark.parametrize(
    ("clients", "expected"), [(100, (28, 6)), (1000, (72, 24)), (10_000, (86, 29))]
)
def test_degree_and_threshold_match_googles_federated_compute(clients, expected):
    quorum = graph.Quorum.of(clients, 1 / 3, 0.05, 3)
    dropouts = clients - quorum.fewest
    degree, threshold = expected
    assert graph.choose_sharing(clients, dropouts, quorum.colluders) == graph.Sharing(*expected)
    assert (
        clients * stats.hypergeom.sf(threshold - 1, clients - 1, quorum.colluders, degree) <= 2**-40
    )
    assert clients * stats.hypergeom.sf(degree - threshold, clients - 1, dropouts, degree) <= 2**-20


def test_small_federations_use_the_complete_graph_and_a_majority():
    assert graph.choose_sharing(9, 3, 1) == graph.Sharing(8, 5)


def test_the_graph_is_regular_symmetric_and_fresh():
    ids = random.Random(0).sample(range(2**62), 60)
    groups = graph.neighbourhoods(ids, 10)
    assert all(len(set(group)) == 11 and client in group for client, group in groups.items())
    assert all(client in groups[peer] for client, group in groups.items() for peer in group)
    assert groups != graph.neighbourhoods(ids, 10)


@given(st.floats(1e-3, 1e12), st.integers(3, 2**20))
def test_fixed_point_sums_cannot_wrap_at_the_bound(bound, clients):
    code = fixedpoint.FixedPoint.for_sum(bound, clients)
    assert 2**60 < int(code.encode(np.array([bound]))[0]) * clients < 2**63


@pytest.mark.parametrize("value", [1.001, -1.001, np.nan, np.inf])
def test_fixed_point_refuses_rather_than_clips(value):
    with pytest.raises(SiteError):
        fixedpoint.FixedPoint.for_sum(1, 3).encode(np.array([value]))


def test_fixed_point_refuses_a_bound_without_room():
    with pytest.raises(InputError, match="overflow"):
        fixedpoint.FixedPoint.for_sum(2.0**61, 3)


def test_the_research_mask_with_aes_keeps_its_released_bytes():
    # The first block of CTR-AES128 in NIST SP 800-38A, F.5.1.
    key = bytes.fromhex("2b7e151628aed2a6abf7158809cf4f3c f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff")
    values = np.zeros(2, np.uint64)
    research.add_mask(values, key, aes=True)
    assert values.tobytes().hex() == "ec8cdf7398607cb0f2d21675ea9ea1e4"


@pytest.mark.parametrize("length", [5, wide.BLOCK])
@pytest.mark.parametrize("is_extreme", [False, True])
def test_inner_products_are_those_of_python_integers(length, is_extreme):
    words = np.random.default_rng(0).integers(0, 2**64, (2, 3, length), np.uint64)
    if is_extreme:
        words[:] = 2**64 - 1
    rows, row = words[:, :2], words[:, 2]
    expected = wide.from_integers(wide.to_integers(rows) @ wide.to_integers(row))
    actual = wide.inner_products(rows, row, np.array([0]))
    assert np.array_equal(actual[..., 0], expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_more_carries_than_a_byte_holds_are_all_counted(sign):
    terms = np.random.default_rng(0).integers(0, 2**64, (600, 2, 4), np.uint64)
    terms[:, 0, 0] = 2**64 - 1
    total = wide.zeros(4)
    wide.accumulate(total, terms, subtract=sign < 0)
    assert np.array_equal(total, wide.from_integers(sign * sum(map(wide.to_integers, terms))))
