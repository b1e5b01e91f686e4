"""The checksum on a message."""

import pytest
from Crypto.Cipher import AES

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.flower.envelope import RECORD, pack, unpack
from fedchi2_flwr.wire.codec import Envelope


def test_the_checksum_is_gmac_as_another_library_computes_it():
    gmac = AES.new(bytes(16), AES.MODE_GCM, nonce=bytes(12))
    gmac.update(b"an instruction, and its request")
    record = pack(Envelope(b"an instruction, ", b"and its request"))[RECORD]
    assert record["request"] == b"and its request" + gmac.digest()


@pytest.mark.parametrize("place", [0, 2**20 + 3, -1])
def test_one_flipped_bit_in_a_large_upload_is_found(place):
    upload = bytearray(2**21 + 5)
    content = pack(Envelope(bytes(upload)))
    assert unpack(content).step == upload
    upload[place] ^= 1
    content["fedchi2.bulk"]["step"].data = bytes(upload)
    with pytest.raises(MessageError, match="damaged"):
        unpack(content)
