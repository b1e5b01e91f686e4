"""What the sites have signed so far in a run. The analyst and each site keep their own copy.

Theory of operation
-------------------
The *context* is a hash chain over the run:

    at first            the hash of the analyst's signed request
    after the keys      hash(context, every site's Hello)
    before a new round  hash(context, every site's Upload in the round before)
    before a follow-up  hash(context, what keeper c opened in the round before)

Every signature and every mask depends on it, and that does two things. Sites that were shown
different things cannot verify each other, and their masks do not cancel, so an analyst who tells
two stories gets nothing. And each round has masks of its own: with the same masks twice, the
analyst could subtract a site's two uploads, and read the difference of its values.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.federation import signing
from fedchi2_flwr.federation.roster import Roster, digest_of
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.releases.rounds import Round, Total
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.wire.federation_messages import Hello, Signed, Upload

T = TypeVar("T")


class Transcript:
    """One party's view of a run, against which it verifies whatever it is shown.

    Once the keys are in, `data_releases` has the one that each site announced, by the site's id,
    and `hellos` all that each said, in the order of the study's sites.
    """

    def __init__(self, roster: Roster, terms: StudyTerms, run: bytes) -> None:
        self.terms = terms
        self.context = run
        self.data_releases: dict[int, str] = {}
        self.hellos: dict[str, Hello] = {}
        self._cards = roster.sites

    def verified(
        self, evidence: Sequence[Signed], signers: Sequence[str], kind: type[T]
    ) -> list[T]:
        """Return the statements, if exactly these sites signed them, in the present context."""
        if [signed.signer for signed in evidence] != list(signers):
            raise MessageError("the server invented, left out or repeated a site")
        return [
            signing.verified(signed, self._cards[signed.signer], self.context, kind)
            for signed in evidence
        ]

    def fresh_keys(self, hellos: Sequence[Signed]) -> dict[str, bytes]:
        """Return each site's public key for this run, and extend the context by them."""
        statements = self.verified(hellos, self.terms.sites, Hello)
        if any(one.runs and len(one.runs.recalled) != len(statements) for one in statements):
            raise MessageError("a site recalls runs of other sites than the study's")
        self.extend(hellos)
        self.hellos = dict(zip(self.terms.sites, statements, strict=True))
        for site, hello in zip(self.terms.site_ids, statements, strict=True):
            if hello.data_release:
                self.data_releases[site] = hello.data_release
        return {name: hello.key for name, hello in self.hellos.items()}

    def add_up(self, signed: Sequence[Signed], current: Round) -> tuple[Vectors, list[Upload]]:
        """Return the sum of all uploads, in which the pair masks cancel, and the uploads too."""
        uploads = self.verified(signed, self.terms.sites, Upload)
        total = Vectors.zeros(current.layout)
        for upload in uploads:
            total.add(Vectors.from_bytes(upload.values, current.layout))
        current.raise_if_flagged(total.plain.view(np.int64))
        return total, uploads

    def open_total(self, total: Vectors) -> Total:
        """Return what a sum shows before any work of the keepers."""
        return Total(
            plain=total.plain.view(np.int64),
            sealed=total.sealed,
            checked=np.zeros(0, np.int64),
            squares=[],
            clients=len(self.terms.sites),
            keepers=0,
        )

    def extend(self, evidence: Sequence[Signed]) -> None:
        """Move the context on, once every site's statement in one exchange has been verified."""
        self.context = digest_of((self.context, [signed.body for signed in evidence]))
