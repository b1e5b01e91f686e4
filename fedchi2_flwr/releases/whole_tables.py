"""The releases of `summands.whole_table`: strata, trend and comparing sites, under `min_cell`.

They are part of the `catalog`, whose rules on tags, fields and imports hold here too.
"""

from typing import TYPE_CHECKING, ClassVar

from typing_extensions import override

from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.composition import Protection
from fedchi2_flwr.releases.protections.calculated_sum import CalculatedSum
from fedchi2_flwr.releases.protections.suppressed.row_suppression import SMALL_TABLE_DOF
from fedchi2_flwr.releases.release import Kind, ProgramAccount, Release
from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.small_counts import Leak
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.study_wide import MinCell, Resolution
from fedchi2_flwr.text import listing

if TYPE_CHECKING:
    from fedchi2_flwr.releases.summands.whole_table.strata_program import StrataProgram

_STRATA = Leak(
    "the answer's rounded numbers",
    "A stratified test's rounded numbers are equations in the strata's tables. With few strata or "
    "sites they narrow those down. Together with other analyses, such as the tables of each column "
    "by stratum, they can give them, small counts included. The same test in two studies, once "
    "with the continuity correction and once without, gives one equation more, and this site does "
    "not refuse the second.",
    (Sentence.EQUATIONS,),
)
_LEFT_OUT = Leak(
    "the records that a test leaves out",
    "A test leaves out the records that lack a stratum, those of a stratum in which a column does "
    "not vary, and in a comparison those of a very small site. Another analysis of the same "
    "columns, in this study or a later one, can include them. Beside it, rounded totals can still "
    "show that some level has such a record. If only a few strata count, the answer and that other "
    "table can give a single record's values. So can two tests that leave out many records each, "
    "and nearly the same ones.",
    (Sentence.SUBTRACTION,),
)
_SITES = Leak(
    "a comparison of few sites",
    "With few sites and classes, the statistic of a comparison narrows down each site's counts for "
    "whoever knows the sites' sizes, and can give them.",
    (Sentence.SITES_NARROWED,),
)

# What has been opened by the time of a test's last sum, whose request goes to every site.
_BEFORE_STRATA_SUMS = Template(
    "told-of-strata",
    "a stratified test's pooled marginals, and whether the strata that count are few, have a small "
    "count, are just two, or have too few records for an answer",
)
_BEFORE_HOMOGENEITY = Template(
    "told-before-homogeneity",
    "for a 2×2 table that gets an odds ratio, all of the stratified test's answer but its "
    "Breslow–Day statistic, and so a range for the counts of single sites if they are few",
)
_BEFORE_COMPARISON = Template(
    "told-of-comparison",
    "how many sites a comparison covers, and their class totals",
)


class _WholeTable(Release, frozen=True, kw_only=True):
    kind = Kind.SEALED_STATISTIC
    method = "exact"
    # What an operator calls the analysis.
    noun: ClassVar[str]
    # The part of its promise that the approval screen always shows.
    headline: ClassVar[Sentence]

    min_cell: MinCell

    @override
    def advice_on_permission(self, permission: str) -> str:
        return (
            "under min_cell, a test within strata or across the sites needs an approval, or a "
            "policy that sets `subgroups`"
        )

    def _account(
        self, question: Question, sealed: str, promise: str, *leaks: Leak
    ) -> ProgramAccount:
        """In `promise`, {small} stands for a small count, and {rounded} for the rule on totals."""
        small = f"1 to {self.min_cell - 1}"
        rounded = (
            f"If the records that it leaves out have a total of {small}, its totals are rounded"
        )
        promise = promise.format(small=small, rounded=rounded)
        titles = (" × ".join(question.variables[axis].name for axis in t) for t in self.tables)
        within = " within sites" if self.per_site_method == "stratified" else ""
        return ProgramAccount(
            subject=f"a {self.noun}{within} on {listing(titles, most=None)}",
            settings=self.settings,
            answer=f"each {self.noun}",
            sealed=sealed,
            promise=promise,
            headline=self.headline(largest=self.min_cell - 1),
            leaks=leaks,
        )

    def _verdict(self) -> Notice:
        from fedchi2_flwr.releases.summands.whole_table.crude_table import CRUDE_VERDICT

        return CRUDE_VERDICT(largest=self.min_cell - 1)


class _Cmh(_WholeTable, frozen=True, kw_only=True):
    noun = "stratified test"
    headline = Sentence.STRATA_WITHHELD
    takes_strata = True

    resolution: Resolution
    correction: bool
    effects: bool

    @override
    def account(self, question: Question) -> ProgramAccount:
        sealed = "the pooled table of each stratum"
        if self.per_site_method:
            sealed = "the pooled table and the sums of the sites' own terms"
        promise = (
            "A stratified test is withheld if it would rest on {small} records, or if its pooled "
            f"table has such a count and at most {SMALL_TABLE_DOF} degrees of freedom. "
            "{rounded}. Where ten or more strata count, that holds only for records that lack a "
            "stratum. A single stratum's counts stay sealed, and may be small."
        )
        return self._account(question, sealed, promise, _STRATA, _LEFT_OUT)

    def _composed(self, program: "type[StrataProgram]") -> Protection:
        summand = program(
            self.tables,
            min_cell=self.min_cell,
            resolution=self.resolution,
            correction=self.correction,
            with_odds=self.effects,
        )
        return CalculatedSum(summand)


class CmhByColumns(_Cmh, tag="CmhByColumns", frozen=True, kw_only=True):
    """The crude marginals and the Cochran–Mantel–Haenszel test, with `effects` for 2×2 tables."""

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.whole_table.strata_program import StrataProgram

        return self._composed(StrataProgram)


class CmhBySite(_Cmh, tag="CmhBySite", frozen=True, kw_only=True):
    """The same, with the sites as strata."""

    per_site_method = "stratified"

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.whole_table.strata_program import SiteStrataProgram

        return self._composed(SiteStrataProgram)

    @override
    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        told = self._verdict(), _BEFORE_STRATA_SUMS()
        return (*told, _BEFORE_HOMOGENEITY()) if self.effects else told


class CheckedTrend(_WholeTable, tag="CheckedTrend", frozen=True, kw_only=True):
    """The marginals and the one sum that gives the test of trend, if no cell is small."""

    noun = "test of trend"
    headline = Sentence.TREND_WITHHELD
    takes_many_tables = False

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.whole_table.trend_program import TrendProgram

        return CalculatedSum(TrendProgram(self.tables, min_cell=self.min_cell))

    @override
    def account(self, question: Question) -> ProgramAccount:
        promise = "A test of trend is withheld if its pooled table has a count of {small}."
        return self._account(question, "the pooled table of a trend", promise)

    @override
    def withholds_rows(self, table: Table) -> bool:
        """Have a site's history treat the table as that of a plain test, with the same totals."""
        return bool(table)


class CheckedComparison(_WholeTable, tag="CheckedComparison", frozen=True, kw_only=True):
    """The class totals and Pearson's statistic of site × class, if they show no small count."""

    noun = "comparison of the sites"
    headline = Sentence.SMALL_SITE_LEFT_OUT
    per_site_method = "heterogeneity"
    takes_many_tables = False

    resolution: Resolution

    @override
    def compose(self) -> Protection:
        from fedchi2_flwr.releases.summands.whole_table.comparison_program import ComparisonProgram

        program = ComparisonProgram(self.tables, min_cell=self.min_cell, resolution=self.resolution)
        return CalculatedSum(program)

    @override
    def account(self, question: Question) -> ProgramAccount:
        from fedchi2_flwr.releases.summands.whole_table.comparison_program import FEW_DOF

        sealed = "the class totals and the sums of the sites' own terms"
        promise = (
            "A comparison leaves out a site with {small} records, and is withheld if the other "
            "sites have such a class total. Its statistic is also withheld if the cells that "
            f"expect under 1 hold so few records in all or, with at most {FEW_DOF} degrees of "
            "freedom, if any one compared site has such a count in a class. {rounded}."
        )
        return self._account(question, sealed, promise, _SITES, _LEFT_OUT)

    @override
    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        return self._verdict(), _BEFORE_COMPARISON()
