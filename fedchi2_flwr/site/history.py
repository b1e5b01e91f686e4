"""What a site refuses because of the sums that it has helped to open.

Each answer may be safe alone, while two of them give away by subtraction what neither shows. So a
site logs an `Answer` for each sum, and `History` compares a new plan with those. An answer holds
only what the analyst knows already, so a refusal that rests on it tells nothing about the records.

There are five rules, each with an example at its method or module:

- Two sums cover the same sites, or differ by enough of them (`memberships`).
- A column is always checked for small counts in the same way (`other_checks`).
- A column whose rows can be withheld is in one table only (`row_rule`).
- Without an approval, a column keeps its first subgroup and definition (`first_use`), and the
  first times and groups of its curves and medians (`first_times`).
- A hidden table is sketched or fitted in only a few ways (`_judge_equations`).

All of them see through a derived variable to its real columns, so a new name is no fresh start.

No rule here looks at which records were counted. The approval screen does, for the operator alone,
and for that the first answer to a plan holds the plan.
"""

import math
from collections.abc import Collection, Iterable

from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.site import first_use
from fedchi2_flwr.site.logged_answer import Answer, checks_of_large_tables, equations_in, table_name
from fedchi2_flwr.site.memberships import Memberships, SumOfSites
from fedchi2_flwr.site.past import Past
from fedchi2_flwr.site.policy import Policy, refusal
from fedchi2_flwr.study.question import Table


class History:
    """A site's earlier answers, as they bear on a plan. `me` is its id in the present run."""

    def __init__(self, past: Past, policy: Policy, plan: Plan, me: int) -> None:
        self._past = past
        self._policy = policy
        self._plan = plan
        self._asked = Answer.to(plan, me, ())
        columns = self._asked.columns
        self._related = [past.by_column[name] for name in columns if name in past.by_column]
        # Sums over other columns still differ by a site's number of records. An operator who
        # approves the study is told so, and can accept it.
        self._sums = {} if policy.approved else dict(past.sums)
        self.count_sums_on(columns)
        self._is_repeat = any(self._asked.plan in known.plans for known in self._related)
        self._newcomers: frozenset[int] = frozenset()
        self._heeds_accepted_change = False
        self._accepted_checks: frozenset[str] = frozenset()

    @property
    def related_plans(self) -> set[str]:
        """The digests of the plans that the site has answered on any of these columns."""
        return set().union(*(known.plans for known in self._related))

    def judge(self) -> None:
        """Refuse the plan if, with earlier answers, it would show counts that the policy hides."""
        policy = self._policy
        if policy.checks_cells:
            self._judge_checks()
            if not policy.subgroups:
                # A stock node starts afresh for each message, and loads only the rules it has.
                from fedchi2_flwr.site.row_rule import RowRule

                RowRule(policy, self._plan, self._asked, self._related).judge()
            if not (policy.approved or self._is_repeat):
                self._judge_first_use()
        elif policy.counts_equations and not policy.shows_table:
            self._judge_equations()

    def count_sums_on(self, columns: Iterable[str]) -> None:
        """Hold the plan's sites against those of the earlier sums on these columns too."""
        for known in filter(None, map(self._past.by_column.get, columns)):
            for then, place in known.sums.items():
                # Of several places of one sum, the latest stays.
                self._sums[then] = max(place, self._sums.get(then, place))

    def accept_newcomers(self, sites: Iterable[int]) -> None:
        """Take it that these sites accept their exposure by the sums before their first one."""
        self._newcomers = frozenset(sites)

    def heed_accepted_change(self) -> None:
        """Allow the set of sites that a stock node's operator has accepted, if there is one."""
        self._heeds_accepted_change = True

    def accept_other_checks(self, accepted: frozenset[str] | None) -> None:
        """Take it that the operator accepts these of the `other_checks`, or with None all."""
        self._accepted_checks = self.other_checks if accepted is None else accepted

    def fewest_safe(self, sites: Collection[int], gap: int) -> int:
        """Refuse sites that differ too little from an earlier sum's, and say how many must stay."""
        return self.memberships(sites).fewest_safe(gap)

    def memberships(self, sites: Collection[int]) -> Memberships:
        """Return the earlier sums that count against one over these sites."""
        me = self._asked.node
        now = SumOfSites(me, frozenset(sites))
        if self._heeds_accepted_change and self._past.is_accepted_change(now):
            return Memberships({then: then.sites ^ now.sites for then in self._sums}, sites, me)
        # The first sum after a change of sites needs an approval, since it can expose this one too.
        heeds_acceptances = self._policy.approved or now in self._past.sums
        earlier = {
            then: self._accepting(place, sites) if heeds_acceptances else frozenset()
            for then, place in self._sums.items()
        }
        return Memberships(earlier, sites, me)

    def _accepting(self, place: int, present: Collection[int]) -> frozenset[int]:
        """Return the sites that accept their exposure by the sum at this place in the log."""
        past = self._past
        signed = set()
        for site, accepted in past.acceptances.items():
            # A site that is present has asked its own operator about its present data release.
            covers_its_records = site in present or accepted.covers(past.data_releases.get(site))
            if accepted.place > place and covers_its_records:
                signed.add(site)
        later = {site for site in self._newcomers if past.first_sums.get(site, math.inf) > place}
        return frozenset(signed | later)

    @property
    def other_checks(self) -> frozenset[str]:
        """The earlier checks for small counts that could withhold other rows than this plan's.

        Take the rows (80, 4), (60, 6) and (70, 25). A min_cell of 5 can withhold the first and the
        last, and open (60, 6). A min_cell of 7 withholds the first two, and opens their sum,
        (140, 10). The difference is (80, 4). Approvals store these words, so they cannot change.
        """
        return frozenset([*self._other_thresholds(), *self._other_checks_of_large_tables()])

    def _other_thresholds(self) -> list[str]:
        asked = self._asked
        if not asked.min_cell or self._is_repeat:
            return []
        thresholds = set().union(*(known.min_cells for known in self._related))
        return [f"min_cell {other}" for other in sorted(thresholds - {asked.min_cell, 0})]

    def _other_checks_of_large_tables(self) -> list[str]:
        """For a large table's statistic only the marginals are checked, so less is withheld."""
        if self._is_repeat:
            return []
        return [
            f"another method on {table}"
            for table, every_cell in self._asked.every_cell.items()
            if any((table, not every_cell) in known.every_cell for known in self._related)
        ]

    def _judge_checks(self) -> None:
        """Refuse unless the operator has accepted all the `other_checks`."""
        advice = ""
        if self._policy.approved:
            advice = ". Its operator can accept that, by approving the study again"
        for other in self._other_thresholds():
            if other not in self._accepted_checks:
                raise refusal(f"has used {other} on these columns, and keeps to it{advice}")
        rule = (
            "opens a large table's statistic or its cells, but not both, since together they would "
            "show the withheld rows"
        )
        own = set(checks_of_large_tables(self._plan))
        if any((table, not every_cell) in own for table, every_cell in own):
            raise refusal(rule)
        if not self._accepted_checks.issuperset(self._other_checks_of_large_tables()):
            raise refusal(f"{rule}{advice}")

    def _judge_first_use(self) -> None:
        """Refuse another subgroup or definition than before, where the policy has pinned none."""
        from fedchi2_flwr.site import first_times

        policy = self._policy
        question = self._plan.question
        reason = "since two answers could differ by one record"
        subgroup = first_use.unpinned(policy, first_use.selectors(question))
        for earlier in set().union(*(known.subgroups for known in self._related)):
            if first_use.unpinned(policy, earlier) != subgroup:
                raise refusal(
                    f"keeps to the subgroup of an earlier study on these columns, {reason}. Its "
                    "operator can pin the levels or edges of the columns under `where`, in both "
                    "studies, or in a federation approve the study"
                )
        for variable in first_use.redefined(policy, question, self._past.definitions):
            raise refusal(
                f"keeps to an earlier study's definition of the columns of {variable.name!r}, "
                f"{reason}. Its operator can pin the new one, or in a federation approve the study"
            )
        first_times.judge(policy, self._plan, self._past.definitions)

    def _judge_equations(self) -> None:
        """Refuse one sketch or fit too many of a table whose cells stay hidden.

        Each is an equation in the cells. Given its marginals, a 4 × 5 table has 12 unknowns, so 12
        sketches with different seeds could be solved for them. Its release allows 3. An equation
        that was opened before adds nothing, so it can always be repeated.
        """
        question = self._plan.question
        for release in self._plan.releases:
            for table in release.tables:
                equations, most = equations_in(release, question, table)
                if not equations or not self._hides_cells(table):
                    continue
                name = table_name(question, table)
                opened: set[str] = set()
                for known in self._related:
                    opened.update(known.equations.get(name, ()))
                new = set(self._asked.equations[name]) - opened
                if new and len(opened) + len(new) > most:
                    raise refusal(
                        f"opens at most {most} different sketches or fits of a table, since more "
                        "would show its cells; repeat an earlier one, or use the default test"
                    )

    def _hides_cells(self, table: Table) -> bool:
        """Say whether the site has pinned the table's variables, and so wants its cells hidden."""
        policy = self._policy
        variables = [self._plan.question.variables[axis] for axis in table]
        if not variables or not all(policy.pinned(variable.name) for variable in variables):
            return False
        if len(variables) > 1:
            return True
        # A test against any other column would open this histogram anyway, as its marginal.
        return policy.columns is not None and len(policy.columns) <= 1
