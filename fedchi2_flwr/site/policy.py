"""What a site's operator allows, and how the file that says so is read.

A policy file has one of two formats. Format 1 allows most things unless a key forbids them.
Format 2 refuses whatever it does not name, and has safeguards that no key sets. `read_policy` turns
either into the same explicit rules, so no other code needs to know the format. `judging` and
`history` apply the rules.
"""

import os
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, structs

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.settings import Settings, build, refuse_unknown
from fedchi2_flwr.study.study_wide import DEFAULT_RESOLUTION, LevelCount
from fedchi2_flwr.study.toml_files import read_versioned, with_listed_variables
from fedchi2_flwr.study.variables import Variable

MethodName = Literal[
    "exact",
    "sketch",
    "table",
    "paper",
    "stratified",
    "heterogeneity",
    "private",
    "sum",
    "paillier",
    "clear",
]
PositiveReal = Annotated[float, Meta(gt=0)]
NonNegativeReal = Annotated[float, Meta(ge=0)]
SiteCount = Annotated[int, Meta(ge=limits.MIN_CLIENTS, le=limits.MAX_CLIENTS)]

FORMATS = 1, 2
# Keys that let the analyst choose how counts are weighed, which can be aimed at single cells.
PERMISSIONS = "known_marginals", "free_seeds", "expected_shares"
# A sum of per-site parts is not sealed, and to more digits it would identify the sites' counts.
FINEST_FOR_PER_SITE_SUMS = 0.01


class Safeguards(msgspec.Struct, frozen=True, kw_only=True):
    """The rules that follow from a policy file's format, and have no key of their own.

    Format 2 has all of them. Format 1 has none, except `caps_terms` if it sets `max_levels`.
    """

    # Under `allow_refusals`, a file that does not fit is still reported through the masked sum.
    hides_unfit_files: bool = True
    # Earlier sums count against a later study, even if no variable is pinned.
    remembers_all_sums: bool = True
    # A sum needs two more sites than may collude, so that the colluders cannot isolate one.
    outnumbers_colluders: bool = True
    # A study must assume at least the default share of colluding sites.
    assumes_colluders: bool = True
    # A sum of per-site parts needs enough sites that it cannot be solved for the parts.
    hides_per_site_parts: bool = True
    # Noisy counts need `total_epsilon`. Since that cap protects each record, such a study may
    # leave out any records.
    caps_total_noise: bool = True
    # `max_levels` also limits the terms that a column is searched for.
    caps_terms: bool = True
    # `methods` and `min_clients` also bind on training that is not a secure sum.
    binds_training: bool = True

    @property
    def are_complete(self) -> bool:
        """Whether every safeguard is on, as a federation requires."""
        return all(structs.astuple(self))


class Policy(Settings, frozen=True):
    """The rules that a site enforces. The defaults are those of format 2.

    The fields from `columns` to `frozen_data` are the keys of a policy file, which the manual
    explains. The rest follow from the file as a whole, or from an approval.
    """

    # Only for the site's log. No rule depends on it.
    format: int = 2
    # None allows every column.
    columns: tuple[str, ...] | None = ()
    methods: tuple[MethodName, ...] = ("exact", "sketch", "heterogeneity", "private")
    min_clients: SiteCount = limits.MIN_CLIENTS
    max_levels: LevelCount = 1000
    finest_resolution: PositiveReal = DEFAULT_RESOLUTION
    discovery: bool = True
    # The pinned variables, real or derived: a study must define these names exactly so.
    variables: tuple[Variable, ...] = ()
    # None allows every mark for a missing value.
    missing: tuple[str, ...] | None = ()
    drop_undeclared: bool = False
    require_privacy: bool = False
    max_epsilon: PositiveReal = 10.0
    max_delta: PositiveReal = 1e-4
    total_epsilon: NonNegativeReal | None = None
    total_delta: NonNegativeReal = 1e-3

    min_cell: Annotated[int, Meta(ge=0, le=limits.MAX_MIN_CELL)] = 0
    # None stands for `min_clients`.
    min_difference: Annotated[int, Meta(ge=0, le=limits.MAX_CLIENTS)] | None = None
    # The columns that may be searched for words, or True for all.
    text: tuple[str, ...] | bool = False
    subgroups: bool = False
    known_marginals: bool = False
    free_seeds: bool = False
    expected_shares: bool = False
    unsafe_sharing: bool = False
    require_approval: bool = False
    # Where these are not set, `judging.allowed_checks` decides. An approval then allows them.
    count_excluded: bool | None = None
    check_coding: bool | None = None
    # Where this is not set, `min_cell` decides.
    frozen_data: bool | None = None

    # Whether the operator has approved the study at hand.
    approved: bool = False
    # The keys that the file sets, so that it can be written again in format 2.
    named: frozenset[str] = frozenset()
    safeguards: Safeguards = Safeguards()
    # A coarser limit for sums of per-site parts. None leaves them to `finest_resolution`.
    finest_per_site_resolution: float | None = FINEST_FOR_PER_SITE_SUMS
    # Whether the operator asked for noisy counts, rather than leaving them on by default.
    chose_noise: bool = False
    # Whether the site counts the different sketches and fits of a pinned table, and stops before
    # they give its cells. Where the permissions are off by default, they take the place of this.
    counts_equations: bool = False

    @property
    def checks_cells(self) -> bool:
        """Whether small counts must be withheld. No count lies between 0 and a `min_cell` of 1."""
        return self.min_cell > 1

    @property
    def freezes_data(self) -> bool:
        """Whether the site answers from a data release, and not straight from its file."""
        return self.checks_cells or bool(self.frozen_data)

    @property
    def remembers_sums(self) -> bool:
        """Whether the sums that the site has answered can count against a later study."""
        return self.safeguards.remembers_all_sums or bool(self.variables)

    @property
    def names_unfit_files(self) -> bool:
        """Whether, under `allow_refusals`, the site says by name that its file does not fit."""
        return not self.safeguards.hides_unfit_files

    @property
    def lets_records_be_left_out(self) -> bool:
        """Whether a study may ask about any part of the records."""
        return self.subgroups or self.approved

    @property
    def shows_table(self) -> bool:
        """Whether the pooled cells are no secret, so that ways of asking for them do no harm."""
        if self.checks_cells:
            return False
        return "table" in self.methods or "paper" in self.methods

    def allows_column(self, name: str) -> bool:
        """Say whether a study may use the column, however it spells the name."""
        return self.columns is None or _is_among(name, self.columns)

    def allows_searching(self, name: str) -> bool:
        """Say whether a study may search the column for words."""
        if isinstance(self.text, bool):
            return self.text
        return _is_among(name, self.text)

    def permits(self, permission: str) -> bool:
        """Say whether the policy grants a key that `Release.permissions` asks for."""
        if permission == "subgroups":
            # Strata and formulas show no more than the table of all their columns.
            return self.lets_records_be_left_out or self.shows_table
        if permission == "stratify_by_site":
            return self.allows_by_site("stratified")
        if permission == "count_excluded":
            return self.count_excluded is not False
        return bool(getattr(self, permission, False))

    def allows_by_site(self, method: str) -> bool:
        """Say whether a sealed analysis may look at each site apart, as `method` does.

        The policy must list that word. But beside `min-cell` the word once had no effect, so it may
        have been left out for that reason. There the operator's approval can take its place.
        """
        return method in self.methods or (self.checks_cells and self.approved)

    def pinned(self, name: str) -> Variable | None:
        """Return the site's own definition of a column or a derived variable, if it has one."""
        for variable in self.variables:
            if canonical(variable.name) == canonical(name):
                return variable
        return None

    def with_approval(self) -> "Policy":
        """Return the policy for a study that the operator has approved.

        Approval settles the analyst's choices. Columns, methods, pins and limits still bind.
        """
        granted = dict.fromkeys(PERMISSIONS, True)
        return structs.replace(self, approved=True, text=True, **granted)

    def gap(self, colluders: int) -> int:
        """Return by how many sites two sums must differ, if they differ at all. 0 sets no limit."""
        if self.min_difference == 0:
            return 0
        if self.checks_cells:
            # Nobody has checked the difference of two sums for small counts, so none will do.
            return limits.MAX_CLIENTS
        return max(self.min_difference or self.min_clients, fewest_beside(colluders))


def refusal(rule: str) -> SiteError:
    """Return the error for a broken rule, whose words go on from "the site's policy"."""
    return SiteError(f"the site's policy {rule}")


def fewest_beside(colluders: int) -> int:
    """Return the size of the smallest sum that hides each site, once the colluders subtract theirs.

    With one colluder that is three: what remains is the sum of two sites.
    """
    return colluders + 2


def _is_among(name: str, names: tuple[str, ...]) -> bool:
    return canonical(name) in map(canonical, names)


FORMAT_1_KEYS = (
    "columns",
    "methods",
    "min_clients",
    "max_levels",
    "finest_resolution",
    "discovery",
    "variables",
    "missing",
    "drop_undeclared",
    "require_privacy",
    "max_epsilon",
    "max_delta",
    "total_epsilon",
    "total_delta",
)
KEYS = (
    *FORMAT_1_KEYS,
    "min_cell",
    "min_difference",
    "text",
    "subgroups",
    *PERMISSIONS,
    "unsafe_sharing",
    "require_approval",
    "count_excluded",
    "check_coding",
    "frozen_data",
)
_FORMAT_1_DEFAULTS: dict[str, Any] = {
    "columns": None,
    "methods": ("exact", "sketch", "heterogeneity", "private", "sum"),
    "missing": None,
    "min_difference": 0,
    "text": True,
    **dict.fromkeys(PERMISSIONS, True),
}


def read_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy file of either format.

    Raises
    ------
    SiteError
        If the file is missing or invalid. Only the detail, which stays at the site, names it.
    """
    reason = "the site's policy file is missing or invalid"
    try:
        version, settings = read_versioned(path, FORMATS)
    except InputError as error:
        raise SiteError(reason, str(error)) from None
    try:
        refuse_unknown(settings, KEYS)
        from_settings = _from_format_1 if version == 1 else _from_format_2
        return from_settings(with_listed_variables(settings))
    except InputError as error:
        raise SiteError(reason, f"{path}: {error}") from None


def _from_format_1(settings: dict[str, Any]) -> Policy:
    newer_keys = settings.keys() - FORMAT_1_KEYS
    if newer_keys:
        raise InputError(f"{min(newer_keys).replace('_', '-')} needs format = 2")
    safeguards = dict.fromkeys(Safeguards.__struct_fields__, False)
    safeguards["caps_terms"] = "max_levels" in settings
    return structs.replace(
        build(Policy, _FORMAT_1_DEFAULTS | settings),
        format=1,
        named=frozenset(settings),
        safeguards=Safeguards(**safeguards),
        finest_per_site_resolution=None,
        counts_equations=True,
    )


def _from_format_2(settings: dict[str, Any]) -> Policy:
    if "columns" not in settings:
        raise InputError("format 2 needs `columns`, the list of columns that a study may use")
    policy = build(Policy, settings)
    if policy.checks_cells and policy.frozen_data is False:
        raise InputError(
            "frozen-data cannot be false beside min-cell, since two runs of a study would show "
            "each new record"
        )
    lists_private = "methods" in settings and "private" in policy.methods
    sets_resolution = "finest_resolution" in settings
    return structs.replace(
        policy,
        named=frozenset(settings),
        finest_per_site_resolution=None if sets_resolution else FINEST_FOR_PER_SITE_SUMS,
        chose_noise=policy.require_privacy or lists_private,
    )


# For a deployed site that names no policy file.
DEFAULT = structs.replace(_from_format_1({}), check_coding=True)
# Virtual clients hold data that the analyst already has.
UNRESTRICTED = structs.replace(
    DEFAULT,
    methods=get_args(MethodName),
    max_levels=limits.MAX_LEVELS,
    finest_resolution=1e-9,
    drop_undeclared=True,
    unsafe_sharing=True,
    subgroups=True,
)
