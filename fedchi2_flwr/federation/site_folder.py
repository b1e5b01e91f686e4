"""A site's folder in a federation: where its data are, its policy, its approvals and its log."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedchi2_flwr import small_counts
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.federation import exposure, storage
from fedchi2_flwr.federation.approvals import Approvals
from fedchi2_flwr.federation.member import CARD, KEYS, Member
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.roster import Roster, check_name, site_id
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.reading.reader import read, read_at_site
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.site.data_file import DataFile
from fedchi2_flwr.site.data_log import REBUILT
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.settings import parse
from fedchi2_flwr.study.toml_files import read_versioned

SETTINGS = "site.toml"
POLICY = "policy.toml"
APPROVALS = "approvals.jsonl"

DEFAULT_MIN_CELL = 5

# A policy speaks before any study is known, so it cannot list the risks of each analysis.
ABOUT_MIN_CELL = (
    f"{small_counts.promise_in_brief(DEFAULT_MIN_CELL)} The approval screen names each study's "
    "further risks, such as a model's estimates and what a keeper learns."
)
_MIN_CELL_COMMENT = textwrap.fill(ABOUT_MIN_CELL, 99, initial_indent="# ", subsequent_indent="# ")
_SAFE_POLICY = f"""\
# What this site allows. docs/reference/policy.md explains every key.
format = 2
# Every study needs `fedchi2 site approve`. If false, one on pinned [variables] can run without.
require-approval = true
{_MIN_CELL_COMMENT}
min-cell = {DEFAULT_MIN_CELL}
methods = ["exact", "table"]
"""


class Site(Member):
    """A member that holds records, as its folder describes it. Each file is read when needed."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder, "site")
        self.id = site_id(self.name)
        self.approvals = Approvals(self.folder / APPROVALS)

    @classmethod
    def set_up(
        cls, folder: Path, name: str, data: Path, columns: Sequence[str], reading: Mapping[str, Any]
    ) -> "Site":
        """Make a new site's folder, with fresh keys and a policy that allows only these columns.

        The data are read first, so that nothing is written if the settings do not fit them.
        """
        check_name(name)
        if not columns or not all(columns):
            raise InputError("name the columns that studies may use, such as --columns age,sex")
        wanted = Wanted(tuple(columns), tuple(columns), own_columns=tuple(columns))
        records = read(data, wanted, parse(Reading, reading), name)
        for column in columns:
            records.column(column)

        storage.make_folder(folder, KEYS, CARD, SETTINGS, POLICY)
        settings = {key.replace("_", "-"): value for key, value in reading.items()}
        if "mapping" in settings:
            settings["mapping"] = os.path.abspath(settings["mapping"])
        storage.write_stored(folder / SETTINGS, {"data": os.path.abspath(data), **settings})
        policy = _SAFE_POLICY + tomli_w.dumps({"columns": columns})
        storage.write(folder / POLICY, policy.encode())
        Member.create(folder, MemberKeys.fresh("site"), name)
        return cls(folder)

    def node(self, run_id: int = 0, approved: bool = False) -> Node:
        """Return the site's policy and log, as they apply with or without an approval."""
        config = {"policy-path": self.folder / POLICY}
        # Approvals outlast an edit to the policy, and their screens promised frozen data.
        return Node(config, run_id, virtual=False, approved=approved, stays_frozen=True)

    def data(self) -> tuple[Path, Reading]:
        """Return the site's data file and how to read it, without opening it."""
        try:
            _, settings = read_versioned(self.folder / SETTINGS, (storage.FORMAT,))
            data = settings.pop("data", None)
            if not isinstance(data, str):
                raise InputError("data must name the site's file")
            mapping = settings.get("mapping")
            if isinstance(mapping, str):
                settings["mapping"] = os.path.abspath(self.folder / mapping)
            return self.folder / data, parse(Reading, settings)
        except InputError as error:
            raise SiteError("the site's settings are invalid", f"{SETTINGS}: {error}") from None

    def data_file(self) -> DataFile:
        """Return the site's data file, as the source of its data releases."""
        path, reading = self.data()
        settings, key = (str(self.folder / name) for name in (SETTINGS, KEYS))
        return DataFile(str(path), reading, self.name, settings, key)

    def notice_of_change(self) -> str | None:
        """Return a sentence for the operator, if the file has changed since the data release."""
        releases = self.node().data_releases
        if releases and (name := releases.current()):
            return releases.notice_of_change(name, self.data_file())
        return None

    def read(self, wanted: Wanted, node: Node) -> Records:
        """Read the wanted columns of the site's data release, or of its file if it has none."""
        releases = node.data_releases
        if releases is None:
            path, reading = self.data()
            return read_at_site(path, reading, wanted, node.own_columns, self.name)
        if name := releases.current():
            return releases.read(name, wanted)
        copy, _ = self.data_file().copy(node.own_columns or (), tuple(wanted.names or ()))
        return copy.select(wanted)

    def join(self, roster: Roster) -> None:
        """Take a new federation file, and end the approvals that name a member who is not in it.

        An approval must not pass to whoever later takes a removed member's name.
        """
        self.keys(roster)
        names = {card.name for card in roster.members}
        for terms in self.approvals.in_state("approved"):
            if not {terms.analyst, *terms.sites} <= names:
                self.approvals.end(terms)
        for acceptance in exposure.new_acceptances(self._joined_or_none(), roster):
            exposure.log_acceptance(self.node(), acceptance)
        # A site that renews its keys has joined before. One that has not was set up anew.
        if self.name in roster.replaced and not self.has_joined:
            detail = "The folder takes the place of an earlier one, whose answers it does not know."
            self.node().log("noticed", code=REBUILT, detail=detail)
        super().join(roster)

    def approved_on_a_column_of(self, terms: StudyTerms) -> list[StudyTerms]:
        """Return the approved studies that have a column in common with this one."""
        columns = set(terms.columns)
        approved = self.approvals.in_state("approved")
        return [other for other in approved if not columns.isdisjoint(other.columns)]
