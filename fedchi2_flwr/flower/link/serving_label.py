"""What a coordinator is serving, written where a member's diagnosis can read it.

A stock SuperLink knows nothing of this package, but keeps a name for each node. So the coordinator
gives every node the same name: its own version, and the digest of its federation file. A label
only words a diagnosis. No site trusts it for anything.
"""

import re
from typing import NamedTuple, Self

from fedchi2_flwr.federation.roster import Roster
from fedchi2_flwr.version import VERSION
from fedchi2_flwr.wire.codec import PROTOCOL_VERSION

_LABEL = re.compile(r"fedchi2 ([\w.+]{1,40}) protocol ([0-9]{1,9}) file ([0-9a-f]{64})")


class ServingLabel(NamedTuple):
    """The version of this package, of its protocol, and of the federation file."""

    version: str
    protocol: int
    file_digest: str

    @classmethod
    def own(cls, roster: Roster) -> Self:
        """Describe this installation, with this federation file."""
        return cls(VERSION, PROTOCOL_VERSION, roster.digest.hex())

    @classmethod
    def read(cls, node_name: str) -> Self | None:
        """Read a node's name. Releases before protocol 3 wrote no label."""
        match = _LABEL.fullmatch(node_name)
        return cls(match[1], int(match[2]), match[3]) if match else None

    def __str__(self) -> str:
        return f"fedchi2 {self.version} protocol {self.protocol} file {self.file_digest}"
