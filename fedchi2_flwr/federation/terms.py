"""The terms of a study: all that a site approves. Any change makes it another study."""

import hashlib
import math
from typing import Annotated

import msgspec
from msgspec import Meta

from fedchi2_flwr.errors import InputError, MessageError
from fedchi2_flwr.federation.roster import Roster, site_id
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.rounds import Offer
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.study_wide import Participation
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.codec import Ids

ID_LETTERS = 12


def refuse_stock_settings(rules: Participation) -> None:
    """Refuse the settings that have a meaning only on stock Flower."""
    for name in ("keepers", "allow_refusals", "unsafe_sharing"):
        if getattr(rules, name):
            raise InputError(
                f"{name} does not apply in a federation, where the keepers follow from the "
                "federation file and the participants, and every site must finish; to leave a "
                "site out, set participants"
            )


class StudyTerms(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """Who asks what of whom.

    Sites store the hash of its bytes with their approvals, so its fields can never change. A new
    one needs a default, which is not encoded.

    Attributes
    ----------
    analyst
        The one member who may run the study.
    sites
        Those who take part, in the order of their names.
    keepers
        The three of them who keep the seal. In this order they play a, b and c.
    colluders
        How many sites are assumed to side with the analyst.
    plan
        What is asked.
    newcomers
        The sites that were added to the federation later. By approving, each accepts that the
        others' earlier results can be subtracted from this one; see `exposure`.
    """

    analyst: str
    sites: tuple[str, ...]
    keepers: tuple[str, ...]
    colluders: Annotated[int, Meta(ge=0)]
    plan: Plan
    newcomers: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan, rules: Participation, roster: Roster, analyst: str) -> "StudyTerms":
        """Return the terms under which an analyst can run a plan in this federation."""
        refuse_stock_settings(rules)
        sites = roster.chosen(rules.participants)
        if rules.clients not in (None, len(sites)):
            raise InputError(f"clients is {rules.clients}, but the study has {len(sites)} sites")
        terms = cls(
            analyst=analyst,
            sites=sites,
            keepers=roster.keepers_among(sites),
            colluders=rules.quorum(len(sites)).colluders,
            plan=plan,
            newcomers=roster.newcomers_among(sites),
        )
        terms.check(roster)
        # Decoding gives each value its declared type, such as 1.0 for a resolution of 1. Only then
        # are these the bytes that a site accepts.
        return codec.decode(_DECODER, terms.encoded)

    @classmethod
    def received(cls, encoded: bytes) -> "StudyTerms":
        """Decode an analyst's terms, and refuse any other spelling of them than `encoded`.

        So the digest is that of the bytes received, and one study cannot have two digests.
        """
        terms = codec.decode(_DECODER, encoded)
        if terms.encoded != encoded:
            raise MessageError("the study's terms are not in their canonical encoding")
        return terms

    @property
    def encoded(self) -> bytes:
        """The one way to write these terms, with each mapping sorted by its keys."""
        return msgspec.msgpack.encode(self, order="deterministic")

    @property
    def digest(self) -> str:
        """The hash by which approvals and logs name the study."""
        return hashlib.sha256(self.encoded).hexdigest()

    @property
    def id(self) -> str:
        """A short name for people. An approval holds the whole digest."""
        return self.digest[:ID_LETTERS]

    @property
    def quorum(self) -> Quorum:
        """How many sites start and must finish, which is all of them."""
        return Quorum(len(self.sites), len(self.sites), self.colluders)

    @property
    def offer(self) -> Offer:
        """The study in the form that a policy judges."""
        return Offer(plan=self.plan, quorum=self.quorum)

    @property
    def columns(self) -> list[str]:
        """The names of the real columns that the study reads, spelt as policies compare them."""
        return [canonical(variable.name) for variable in self.plan.question.columns]

    @property
    def site_ids(self) -> list[int]:
        """The numbers by which masks and logs name the sites."""
        return [site_id(name) for name in self.sites]

    @property
    def keeper_ids(self) -> Ids:
        """The numbers of keepers a, b and c."""
        return tuple(site_id(name) for name in self.keepers)

    def check(self, roster: Roster) -> None:
        """Refuse terms that do not fit the federation file, or that no site could approve."""
        if self.analyst not in roster.analysts:
            raise InputError(f"the federation has no analyst {self.analyst!r}")
        # Making the quorum refuses too few sites, and more colluders than there are sites.
        if self.sites != roster.chosen(self.sites) or self.quorum.started != len(self.sites):
            raise InputError("the study's list of sites is malformed")
        if self.keepers != roster.keepers_among(self.sites):
            raise InputError("the study's keepers are not those of the federation file")
        if self.newcomers != roster.newcomers_among(self.sites):
            raise InputError("the study's newcomers are not those of the federation file")
        question = self.plan.question
        for variable in question.definitions:
            # Approvals are stored as JSON, which has no infinity and no NaN.
            levels = [*variable.levels, *variable.aliases.values()]
            if any(isinstance(level, float) and not math.isfinite(level) for level in levels):
                raise InputError("a level must be text or a finite number")
            variable.refuse_ambiguous_aliases()
        if not question.variables or self.plan.is_custom:
            raise InputError("a federation's sites hold records, so the study must name columns")


_DECODER = msgspec.msgpack.Decoder(StudyTerms)
