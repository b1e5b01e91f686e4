"""A site's approvals, and the studies that wait for one.

The file is only ever appended to, and a study's latest line gives its state:

========  ============================================================================
State     Meaning
========  ============================================================================
waiting   An analyst has asked, and the operator has not yet decided.
approved  The site answers the study, any number of times.
expired   The approval's time has run out. No line is written for this.
revoked   The operator withdrew the approval, or declined the study.
ended     A member that the study names was removed from the federation.
outdated  The site has made a data release in which the study's columns may differ, or has found
          that its folder lacks a run.
========  ============================================================================

A study is known by the digest of its terms, so any change to them makes it another study.

An approval also says which edition of the screen the operator read, since it can cover only the
checks on the data that this screen named. Likewise it lists the `other_checks` for small counts,
of earlier answers, that the screen warned of. Until the site has a data release, it also says which
file the screen was drawn from: see `first_release`. If the screen warned that the site's own counts
can show, `exposed_release` says of which data release: see `exposure`. And it lists the `twins` of
its columns that the screen named, which count as one column from then on, whatever becomes of it.

A line whose terms cannot be read back harms only its own study, which is then not approved. Any
other damage could hide any revocation, and approves nothing until `repair` has run.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.site.data_file import SourceStamp
from fedchi2_flwr.site.site_journal import SiteJournal

ApprovalState = Literal["waiting", "approved", "expired", "revoked", "ended", "outdated"]
_ApprovalEvent = Literal["waiting", "approved", "revoked", "ended", "outdated"]
# The canonical names of two columns.
ColumnPair = tuple[str, str]
_SHORTEST_ID = 6
# How much each analyst can put on the waiting list.
MOST_WAITING = 100
_MOST_WAITING_LETTERS = 16 * 2**20
# The first edition's lines have no number. The second names the check of scale, and the score
# of sparse strata. The third names related columns, and the rounding of a Table 1's means.
_FIRST_SCREEN = 1
_SECOND_SCREEN = 2
_THIRD_SCREEN = 3


class SeenFile(msgspec.Struct, frozen=True):
    """The file that an approval screen was drawn from, and whether it fitted the study."""

    source: SourceStamp | None
    fits: bool


class _Line(msgspec.Struct):
    """One line of the file."""

    event: _ApprovalEvent
    study: str
    time: datetime
    # JSON text. It is decoded only when needed, so that damage cannot block other approvals.
    terms: str
    until: datetime | None = None
    screen: int = _FIRST_SCREEN
    other_checks: frozenset[str] = frozenset()
    seen: SeenFile | None = None
    exposed_release: str | None = None
    twins: frozenset[ColumnPair] = frozenset()


@dataclass(frozen=True)
class Approval:
    """Where one study stands at a site, and since when. `until` is the end of an approval."""

    digest: str
    event: _ApprovalEvent
    since: datetime
    until: datetime | None
    encoded_terms: str
    screen: int
    other_checks: frozenset[str]
    seen: SeenFile | None
    exposed_release: str | None

    @property
    def state(self) -> ApprovalState:
        """Where the study stands now."""
        if self.event != "approved":
            return self.event
        # An approval without a clear end must not last for ever.
        if self.until is None or self.until.tzinfo is None:
            return "expired"
        return "approved" if datetime.now(UTC) < self.until else "expired"

    @property
    def covers_scale_check(self) -> bool:
        """Whether the operator was told that the sites compare the scale of their numbers."""
        return self.screen >= _SECOND_SCREEN

    @property
    def covers_sparseness(self) -> bool:
        """Whether the operator was told that a test by site scores how sparse its strata are."""
        return self.screen >= _SECOND_SCREEN

    @property
    def covers_related_columns(self) -> bool:
        """Whether the operator was told of any two columns of which one undoes the other."""
        had_records = self.seen is None or self.seen.fits
        return self.screen >= _THIRD_SCREEN and had_records

    @property
    def is_from_before_releases(self) -> bool:
        """Whether a version gave it that froze no data, and noted nothing of the file."""
        return self.screen < _THIRD_SCREEN

    @property
    def covers_rounded_means(self) -> bool:
        """Whether the operator was told that the keepers learn the means that they round."""
        return self.screen >= _THIRD_SCREEN

    @property
    def terms(self) -> StudyTerms:
        """All that the study asks, as it was stored."""
        if self.stored_terms is None or not self.is_intact:
            raise InputError(f"the entry of study {self.digest} is damaged")
        return self.stored_terms

    @cached_property
    def stored_terms(self) -> StudyTerms | None:
        """What the line holds, which after damage can be nothing, or another study's terms."""
        return _decoded(self.encoded_terms)

    @cached_property
    def is_intact(self) -> bool:
        """Whether the stored terms are those of the study that the line names."""
        return self.stored_terms is not None and self.stored_terms.digest == self.digest


class Decisions:
    """The latest line on each study, by its digest, and the same sorted by their event.

    `twins` has, for each column, all that any approval has recorded as its twins.
    """

    def __init__(self) -> None:
        self.latest: dict[str, Approval] = {}
        self.twins: dict[str, set[str]] = {}
        self.by_event: dict[str, dict[str, Approval]] = {
            event: {} for event in get_args(_ApprovalEvent)
        }

    def add(self, entry: dict[str, Any]) -> None:
        """Take in the file's next line, or raise if it is damaged."""
        line = msgspec.convert(entry, _Line)
        for first, second in line.twins:
            self.twins.setdefault(first, set()).add(second)
            self.twins.setdefault(second, set()).add(first)
        approval = Approval(
            line.study,
            line.event,
            line.time,
            line.until,
            line.terms,
            line.screen,
            line.other_checks,
            line.seen,
            line.exposed_release,
        )
        # The damage may be in the digest, and then the line was meant for the study in its terms.
        is_withdrawal = line.event != "approved"
        if is_withdrawal and approval.stored_terms and not approval.is_intact:
            meant = approval.stored_terms.digest
            if line.event != "waiting" or meant in self.by_event["approved"]:
                self._put(replace(approval, digest=meant))
        self._put(approval)

    def _put(self, approval: Approval) -> None:
        if earlier := self.latest.get(approval.digest):
            del self.by_event[earlier.event][approval.digest]
        self.latest[approval.digest] = approval
        self.by_event[approval.event][approval.digest] = approval


class Approvals:
    """The file of a site's approvals. Each call looks at it anew, so a revocation acts at once."""

    def __init__(self, path: Path) -> None:
        self._journal = SiteJournal(path)

    def entries(self) -> dict[str, Approval]:
        """Return the latest word on each study whose terms can be read, by its digest."""
        latest = dict(self._decisions().latest)
        return {digest: entry for digest, entry in latest.items() if entry.is_intact}

    def entry(self, terms: StudyTerms) -> Approval | None:
        """Return the latest word on a study. Of a damaged one, only a revocation counts."""
        entry = self._decisions().latest.get(terms.digest)
        return entry if entry and (entry.is_intact or entry.event == "revoked") else None

    def state(self, terms: StudyTerms) -> ApprovalState | None:
        """Return where the study stands, or None if the file has never heard of it."""
        entry = self.entry(terms)
        return entry.state if entry else None

    def has_revoked_a_part_of(self, terms: StudyTerms) -> bool:
        """Say whether a study of this analyst's on some of these columns is revoked, or may be."""
        columns = set(terms.columns)
        for entry in self._with_event("revoked"):
            if not entry.is_intact:
                return True
            if entry.terms.analyst == terms.analyst and set(entry.terms.columns) <= columns:
                return True
        return False

    def has_accepted_exposure_of(self, release: str) -> bool:
        """Say whether a study with this `exposed_release` is approved, or was until its end."""
        approved = self._with_event("approved")
        return any(entry.exposed_release == release and entry.is_intact for entry in approved)

    def twins_of(self, columns: Iterable[str]) -> set[str]:
        """Return the columns that an approval has recorded as twins of any of these."""
        twins = self._decisions().twins
        return {twin for column in columns for twin in twins.get(column, ())}

    def in_state(self, state: ApprovalState) -> list[StudyTerms]:
        """Return the terms of all studies that are now in this state."""
        return [entry.terms for entry in self.entries().values() if entry.state == state]

    def find(self, prefix: str) -> Approval | None:
        """Return the study whose digest begins with the id that an operator typed, if any."""
        entries = self.entries().values()
        if len(prefix) < _SHORTEST_ID:
            return None
        found = [entry for entry in entries if entry.digest.startswith(prefix.lower())]
        if len(found) > 1:
            digests = ", ".join(entry.digest for entry in found)
            raise InputError(f"several studies begin with {prefix}; name one of {digests}")
        return found[0] if found else None

    def note(self, terms: StudyTerms) -> bool:
        """Put a study on the waiting list, unless the operator has already had a say.

        Return False if its analyst has no room left there.
        """
        with self._journal.lock:
            if self.state(terms) is not None:
                return True
            waiting = [entry for entry in self._with_event("waiting") if entry.is_intact]
            own = [entry for entry in waiting if entry.terms.analyst == terms.analyst]
            letters = sum(len(entry.encoded_terms) for entry in own)
            if len(own) >= MOST_WAITING or letters >= _MOST_WAITING_LETTERS:
                return False
            self._append("waiting", terms)
            return True

    def approve(
        self,
        terms: StudyTerms,
        days: float,
        other_checks: Iterable[str] = (),
        seen: SeenFile | None = None,
        exposed_release: str | None = None,
        twins: Iterable[ColumnPair] = (),
    ) -> datetime:
        """Allow the study for so many days from now, and return when that ends."""
        until = datetime.now(UTC) + timedelta(days=days)
        self._append(
            "approved",
            terms,
            until=until.isoformat(),
            screen=_THIRD_SCREEN,
            other_checks=sorted(other_checks),
            seen=msgspec.to_builtins(seen),
            exposed_release=exposed_release,
            twins=sorted(twins),
        )
        return until

    def revoke(self, terms: StudyTerms) -> None:
        """Withdraw an approval, or decline a study that has none."""
        self._append("revoked", terms)

    def end(self, terms: StudyTerms) -> None:
        """End an approval that no longer fits the federation. Unlike revoking, it blames nobody."""
        self._append("ended", terms)

    def outdate(self, terms: StudyTerms) -> None:
        """End an approval that was given for other records than the site is about to release."""
        self._append("outdated", terms)

    def _decisions(self) -> Decisions:
        try:
            return self._journal.summary(Decisions)
        except OSError as error:
            reason = error.strerror or error
            raise InputError(f"cannot read {self._journal.path}: {reason}") from None

    def _with_event(self, event: _ApprovalEvent) -> list[Approval]:
        return list(self._decisions().by_event[event].values())

    def _append(self, event: _ApprovalEvent, terms: StudyTerms, **more: object) -> None:
        encoded = msgspec.json.encode(terms).decode()
        # The file is never rewritten, so an entry that could not be read back would stay for good.
        read_back = _decoded(encoded)
        if read_back is None or read_back.digest != terms.digest:
            raise InputError("the study holds a value that cannot be stored")
        # In a damaged file an approval would have no effect, and the operator must hear of that.
        if event == "approved":
            self._decisions()
        try:
            self._journal.append(event=event, study=terms.digest, **more, terms=encoded)
        except OSError as error:
            raise InputError(f"cannot write {self._journal.path}: {error}") from None


def _decoded(encoded_terms: str) -> StudyTerms | None:
    try:
        return msgspec.json.decode(encoded_terms, type=StudyTerms)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
