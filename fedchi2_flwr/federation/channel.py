"""The encrypted channel between the analyst and one site, through a SuperLink that neither trusts.

Both ends derive its keys from their fresh X25519 keys for this run. Every message has a key of its
own, named by its direction and by its number in that direction:

    to the site       to-site/1      to-site/2      ...
    to the analyst    to-analyst/1   to-analyst/2   ...

So a message cannot be replayed, reordered or sent back. And since only one end ever encrypts under
each label, no lost or damaged message can lead the two to encrypt under the same key.
"""

from typing import TypeVar

import msgspec

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.secagg.primitives import Use
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.codec import Opaque
from fedchi2_flwr.wire.federation_messages import Encrypted

T = TypeVar("T")


class Channel:
    """One end of the channel. `secret` is the X25519 secret, and `run` the hash of the request."""

    def __init__(self, secret: bytes, run: bytes, site: str, sending: Use, receiving: Use) -> None:
        self._secret = secret
        self._run = run
        self._site = site_id(site)
        self._sending = sending
        self._receiving = receiving
        self._messages_so_far = {sending: 0, receiving: 0}

    @classmethod
    def at_analyst(cls, secret: bytes, run: bytes, site: str) -> "Channel":
        """Return the end that sends steps and receives replies."""
        return cls(secret, run, site, sending=Use.TO_SITE, receiving=Use.TO_ANALYST)

    @classmethod
    def at_site(cls, secret: bytes, run: bytes, site: str) -> "Channel":
        """Return the end that receives steps and sends replies."""
        return cls(secret, run, site, sending=Use.TO_ANALYST, receiving=Use.TO_SITE)

    def send(self, content: Opaque) -> Encrypted:
        """Encrypt the next message to the other end."""
        key = self._next_key(self._sending)
        self._messages_so_far[self._sending] += 1
        return Encrypted(self._run, p.encrypt(key, codec.encode(content)))

    def receive(self, message: Encrypted, decoder: "msgspec.msgpack.Decoder[T]") -> T:
        """Read the next message from the other end, and refuse any other."""
        return codec.decode(decoder, self.decrypt(message))

    def decrypt(self, message: Encrypted) -> bytes:
        """Return the next message's content. Any other is refused, and changes nothing here."""
        try:
            content = p.decrypt(self._next_key(self._receiving), message.box)
        except MessageError:
            raise MessageError("a message was replayed, altered or sent out of turn") from None
        self._messages_so_far[self._receiving] += 1
        return content

    def _next_key(self, direction: Use) -> bytes:
        number = self._messages_so_far[direction] + 1
        return p.derive(self._secret, self._run, direction, self._site, number)
