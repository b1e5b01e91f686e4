"""The one driver of a study. Every engine hands it the total of each round, and nothing else.

Theory of operation
-------------------
A study is a fixed sequence of secure sums, called rounds, which follows from its plan:

1. *Discovery*, if some column has no declared levels, finds the labels that occur at any site. It
   is repeated with a larger lookup table for as long as that proves too small.
2. The *preludes*, if some release has one, open what the sites need to know for their last upload.
   A sketch, for example, needs the pooled marginals.
3. The *releases* of all analyses share the last round, so that they cover the same sites.
4. *Follow-up* rounds, if a release is a program that needs more sums, such as a model's steps. They
   cover those same sites.

Between 1 and 2 each analysis may refuse the levels, before any count is asked for. After 4 each
draws its conclusion, and the runner adds what holds for the whole run: who took part, what was
disclosed, and the warnings about the data.

The runner does not know how a round is added up. An engine reads `round`, gets its total by any
means, and passes that to `accept`::

    runner = Runner(study, quorum)
    while runner.round:
        runner.accept(secure_sum(runner.round))
    runner.results

So a Flower strategy, which is called back for each exchange, and a federation's analyst, who runs a
loop, share all of this code. Inside, the sequence is one generator, which yields each round and is
sent its total. If that raises, the run is over: there is no next round, and no result.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.engine.provenance import provenance
from fedchi2_flwr.engine.study import ReleaseInUse, Study, tables_in
from fedchi2_flwr.errors import InputError, ProtocolError, TooFewRecordsError
from fedchi2_flwr.inference import data_warnings, model_bounds, records_left_out
from fedchi2_flwr.inference.cautions import without_lone_labels
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases import repeated_rows
from fedchi2_flwr.releases.data_checks import CheckResults
from fedchi2_flwr.releases.release import Opened
from fedchi2_flwr.releases.rounds import Request, Round, Total
from fedchi2_flwr.results.definitions import definitions_behind
from fedchi2_flwr.results.disclosure import disclosure_of, min_cell_rule_of, summary_of
from fedchi2_flwr.results.kinds import AnalysisResult, AnyResult, StudyResult
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table

_DROPOUTS = Template(
    "dropouts",
    "{left:,} of {started:,} clients dropped out, and the result does not cover their records. "
    "Running the study again with them would let the server compare the two runs.",
)
_LEFT_DURING_DISCOVERY = Template(
    "left-during-discovery",
    "Discovery had to start again with a larger table, and clients left in between. By comparing "
    "the attempts, the server may see labels that only they have. Declared levels avoid that.",
    exposure=True,
    brief="Discovery may have shown the labels of sites that left.",
)
_LABELS_PUBLISHED = Template(
    "labels-published",
    "Discovery published every label, however few records have it. Declare the levels, with "
    "`other` for the rest, to keep rare labels hidden.",
    exposure=True,
    brief="Discovery published even rare labels.",
)


class Runner:
    """Leads one study through its rounds.

    Attributes
    ----------
    round
        The next round to add up, or None when the run is over.
    results
        The result of each analysis, once the last total is in.
    """

    def __init__(self, study: Study, quorum: Quorum) -> None:
        self.study = study
        self.quorum = quorum
        self._planned = study.planned()
        self.plan = self._planned.plan
        self.results: list[AnalysisResult] = []
        # How many sites were in each attempt at discovery.
        self._discoverers: list[int] = []
        self._checks: CheckResults | None = None
        self._steps = self._rounds()
        self.round: Round | None = next(self._steps)

    def accept(self, total: Total) -> None:
        """Take the total of the current round, and move on to the next round or to the results."""
        self.round = None
        try:
            self.round = self._steps.send(total)
        except StopIteration as finished:
            self.results = finished.value
        except TooFewRecordsError as error:
            question = self.plan.question
            raise data_warnings.naming_the_subgroup(error, question, self._checks) from None

    def run(self, add_up: Callable[[Round], Total]) -> AnyResult:
        """Run all rounds, for an engine that can wait for each total."""
        while self.round:
            self.accept(add_up(self.round))
        return gathered(self.results)

    def _rounds(self) -> Generator[Round, Total, list[AnalysisResult]]:
        request = Request()
        # A request keeps the number 0 until discovery has succeeded.
        while self.plan.discovery and request.number == 0:
            current, total = yield from self._open(request)
            request = current.following(total)
            self._discoverers.append(total.clients)
        settled = self.plan.settled(request.levels)
        self._check_found_levels(settled.question)

        if any(release.prelude for release in settled.releases):
            current, total = yield from self._open(request)
            request = current.following(total)

        current, total = yield from self._open(request)
        latest, latest_total = current, total
        while not latest.ends_with(latest_total):
            latest, latest_total = yield from self._open(latest.following(latest_total))
        opened = current.split(replace(total, openings=latest_total.openings))
        shared_fields = self._shared_fields(request, total)
        results = []
        for analysis, uses in zip(self.study.analyses, self._planned.uses, strict=True):
            results.append(self._conclude(analysis, self._finished(uses, opened), shared_fields))
        # Beside other analyses, one without an answer must not cost theirs.
        if len(results) == 1 and results[0].failure:
            raise InputError(results[0].failure)
        return self._with_records_left_out(model_bounds.narrowed(results), total.clients)

    def _with_records_left_out(
        self, results: list[AnalysisResult], finishers: int
    ) -> list[AnalysisResult]:
        # All records, less a table's, are those left out only if both cover the same sites.
        if self._checks is None or self._checks.clients != finishers:
            return results
        return records_left_out.added_to(results, self._checks, self.plan)

    def _open(self, request: Request) -> Generator[Round, Total, tuple[Round, Total]]:
        """Wait for the total of one round. Keep the checks on the data, if it carries them."""
        current = Round(self.plan, self.quorum, request)
        total = yield current
        self._checks = current.inspection(total) or self._checks
        return current, total

    def _with_found_levels(self) -> set[str]:
        """Return the names of the variables whose levels nobody declared."""
        discovered = {variable.name for variable in self.plan.question.undeclared}
        return discovered.union(self.study.common.found_in_data)

    def _check_found_levels(self, question: Question) -> None:
        """Refuse unsuitable levels that nobody declared: from discovery, or from local files."""
        found = self._with_found_levels()
        for analysis, uses in zip(self.study.analyses, self._planned.uses, strict=True):
            tables = tables_in(uses)
            own = [question.variables[axis] for axis in _axes(tables)]
            analysis.check_levels([variable for variable in own if variable.name in found])
            analysis.check_tables(question, tables)
        for variable in question.variables:
            if variable.name in found:
                # The plan's own question does not have the levels that were found.
                asked = self.plan.question
                spelt_out = asked.spelt_out(asked.definition(variable.name))
                data_warnings.refuse_mixed_classes(variable, spelt_out)
                data_warnings.refuse_twins(variable)

    def _shared_fields(self, request: Request, total: Total) -> dict[str, Any]:
        """Return the fields that all results of the run have alike, given its last round."""
        protection = self.study.common.protection
        return provenance(self.study) | {
            "disclosure": disclosure_of(self.plan, request.levels, total.keepers),
            "summary": summary_of(self.plan, request.levels),
            "where": tuple(map(str, self.plan.question.where)),
            "epsilon": protection.epsilon,
            "delta": None if protection.epsilon is None else protection.delta,
            "min_cell": self.plan.min_cell or None,
            "min_cell_rule": min_cell_rule_of(self.plan),
            "clients_started": self.quorum.started,
        }

    def _finished(self, uses: Sequence[ReleaseInUse], opened: Sequence[Opened]) -> FinishedRun:
        """Gather what one analysis concludes from, out of all that the plan opened."""
        common = self.study.common
        # The plan stands in for a seed, so that a rerun simulates the same p-value. It is fixed
        # before any record is counted, so the draws are independent of the data.
        seed = int(self.plan.digest, 16) if common.seed is None else common.seed
        # Each analysis has a generator of its own, so the others use up none of its draws.
        rng = np.random.default_rng(seed)
        discoverers = self._discoverers[-1] if self._discoverers else 0
        repeated = repeated_rows.repeated_tables(self.plan.releases)
        totalled_again = repeated_rows.rows_totalled_again(self.plan.releases, self.plan.question)
        notices: list[Notice] = []
        first, *further = (
            FinishedRun(
                common,
                opened[use.place],
                use.tables,
                rng,
                discoverers=discoverers,
                repeats_table1=not repeated.isdisjoint(use.tables),
                rows_totalled_again=frozenset(totalled_again),
                notices=notices,
            )
            for use in uses
        )
        return replace(first, further=tuple(further))

    def _conclude(
        self, analysis: Analysis, run: FinishedRun, shared_fields: dict[str, Any]
    ) -> AnalysisResult:
        """Have one analysis infer its result, and add what it need not know about."""
        result = analysis.conclude(run)

        notices = [
            *self._about_data(analysis, run, result),
            *run.notices,
            *self._about_dropouts(run.opened.clients),
        ]
        result = result.with_alpha(run.common.error_rate.alpha)
        counted = [run.question.variables[axis] for axis in _axes(run.all_tables)]
        result = replace(
            result,
            wording=analysis.wording,
            clients_finished=run.opened.clients,
            definitions=definitions_behind(run.question, counted),
            **shared_fields,
        )
        return result.with_notices(notices)

    def _about_data(
        self, analysis: Analysis, run: FinishedRun, result: AnalysisResult
    ) -> Sequence[Notice]:
        """Warn of what the labels and the checks on the data show about one analysis's columns."""
        axes = _axes(run.all_tables)
        notices = []
        grouping = canonical(getattr(analysis, "y", None) or "")
        found = self._with_found_levels()
        for axis in axes:
            variable = run.question.variables[axis]
            notices += data_warnings.about_labels(variable)
            if variable.name in found and canonical(variable.name) == grouping:
                notices += data_warnings.about_groups(variable)
            if variable.name in found and analysis.asked_as == "heterogeneity":
                notices += data_warnings.about_unlabelled(variable)
        if self._checks:
            notices += data_warnings.about_checks(self._checks, run.question, set(axes), result)
        if self.plan.discovery and self.plan.min_cell:
            notices.append(_LABELS_PUBLISHED())
        return without_lone_labels(notices, result)

    def _about_dropouts(self, finished: int) -> list[Notice]:
        started = self.quorum.started
        notices = []
        if finished < started:
            notices.append(_DROPOUTS(left=started - finished, started=started))
        if len(set(self._discoverers)) > 1:
            notices.append(_LEFT_DURING_DISCOVERY())
        return notices


def _axes(tables: Sequence[Table]) -> list[int]:
    """Return the places of the variables in any of the tables, in order."""
    return sorted(set(chain.from_iterable(tables)))


def gathered(results: Sequence[AnalysisResult]) -> AnyResult:
    """Return the only result as it is, or several as the result of one study."""
    if not results:
        raise ProtocolError("there is no result yet")
    return results[0] if len(results) == 1 else StudyResult.of(results)
