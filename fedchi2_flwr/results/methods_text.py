"""Sentences for a paper's methods section, for each kind of result to choose from."""

import math
from collections.abc import Iterable, Iterator, Sequence

from fedchi2_flwr.results import phrases
from fedchi2_flwr.results.definitions import derivation_sentences
from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.results.run_record import RunRecord
from fedchi2_flwr.text import joined

_ADJUSTMENTS = {
    "bh": "by Benjamini and Hochberg's rule",
    "holm": "by Holm's rule",
    "saffron": "by SAFFRON, within a stream of tests",
}
_APPROXIMATE_METHODS = {
    "sketch": "The statistic was estimated from a random projection of the table.",
    "paper": "The statistic was estimated by the Fed-χ² sketch, whose p-value is not reliable.",
}


def paragraph(run: RunRecord, findings: Sequence[Finding], analyses: Iterable[str]) -> str:
    """Put the analyses' own sentences between the setting and the protection, each only once."""
    sentences = [*_setting(run), *analyses, *_protection(run, findings)]
    software = f"fedchi2-flwr {run.version}" if run.version else "fedchi2-flwr"
    return " ".join([*dict.fromkeys(sentences), f"We used {software}."])


def tests(run: RunRecord, findings: Sequence[Finding]) -> Iterator[str]:
    """Say what was tested, and with which test."""
    tested = _not_withheld(findings)
    test = run.words.test or run.words.title
    if run.epsilon and run.method != "paper":
        test = "a χ²-type statistic on the noisy counts, and a parametric bootstrap"
    if run.stratified_by:
        test += f", stratified by {joined(run.stratified_by)}"
    subject = _subject(findings)
    if not tested:
        yield f"Once small counts were withheld, we could not test {subject} with {test}."
        return
    yield f"We tested {subject} with {test}."
    yield from _rounding(run, tested)
    if any(finding.correction and finding.pvalue_method == "asymptotic" for finding in tested):
        yield "A continuity correction was applied to 2×2 tables."


def pvalues(run: RunRecord, findings: Sequence[Finding], adjust: str | None) -> Iterator[str]:
    """Say where p-values are not the plain asymptotic ones, and by which rule they are adjusted."""
    if run.method in _APPROXIMATE_METHODS:
        yield _APPROXIMATE_METHODS[run.method]
    used = {finding.pvalue_method for finding in _not_withheld(findings)}
    if "monte-carlo" in used:
        yield "For sparse tables, or on request, p-values were simulated under the null hypothesis."
    if used & {"exact", "bound"}:
        yield "Some sparse tables got the exact conditional p-value, or an upper bound on it."
    if adjust:
        yield f"Multiple testing was allowed for {_ADJUSTMENTS[adjust]}."


def effects(run: RunRecord, findings: Sequence[Finding]) -> Iterator[str]:
    """Say how the effects and their intervals were estimated, if there are any."""
    estimated = [effect for finding in findings for effect in finding.effects]
    if not estimated:
        return
    level = phrases.percent(estimated[0].confidence)
    if run.stratified_by:
        yield (
            f"Common odds ratios are Mantel and Haenszel's, with {level} intervals from the "
            "variance of Robins, Breslow and Greenland."
        )
    else:
        yield (
            f"Odds ratios and risk ratios have {level} Wald intervals on the log scale, and risk "
            "differences Newcombe's score intervals."
        )
    if any(effect.corrected for effect in estimated):
        yield "Where a cell was zero, half a record was added to the cells of a ratio."
    if any(finding.homogeneity for finding in findings):
        yield "Homogeneity was tested by Breslow and Day's test with Tarone's correction."


def _rounding(run: RunRecord, tested: Sequence[Finding]) -> Iterator[str]:
    """Say which statistics the keepers rounded down. Of several steps, give the largest."""
    # A paragraph has each sentence once, so each must say which test it is about.
    subject = _subject(tested)
    if run.stratified_by:
        subject += f" within {joined(run.stratified_by)}"
    homogeneity = [finding.homogeneity for finding in tested if finding.homogeneity]
    steps_by_name = {
        "statistic": [finding.statistic_step for finding in tested],
        "Breslow–Day statistic": [test.step for test in homogeneity],
    }
    for name, all_steps in steps_by_name.items():
        if steps := set(filter(None, all_steps)):
            rounding = phrases.rounding(max(steps)) + (" or less" if len(steps) > 1 else "")
            yield (
                f"For {subject}, the {name} was {rounding} before it was opened, which can only "
                "raise its p-value."
            )


def _not_withheld(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if not math.isnan(finding.pvalue)]


def _subject(findings: Sequence[Finding]) -> str:
    if len(findings) > 1:
        return f"{len(findings):,} hypotheses"
    (finding,) = findings
    if finding.is_named_after_columns:
        return " against ".join(finding.columns) or "the counts"
    return finding.name


def _setting(run: RunRecord) -> Iterator[str]:
    yield (
        f"Data from {run.clients_finished:,} sites were combined by secure aggregation, in "
        "which each site contributes only masked sums."
    )
    yield from derivation_sentences(run.definitions)
    yield from (each.range_in_full for each in run.definitions if each.range)
    if run.where:
        yield f"The analysis was restricted to records with {joined(run.where)}."
    yield "Records with a missing value were left out of the analyses that need it."


def _protection(run: RunRecord, findings: Sequence[Finding]) -> Iterator[str]:
    if run.min_cell_rule:
        # The programs' own rules would fill half of the paragraph. The report has them below it.
        largest = (run.min_cell or 0) - 1
        yield (
            "To limit disclosure, each analysis was checked on its own for counts from 1 to "
            f"{largest}, and what failed the check was withheld or given as a range."
        )
    elif run.min_cell:
        yield f"Pooled counts from 1 to {run.min_cell - 1} were withheld in each table on its own."
    if any(map(_tests_withheld_levels, findings)):
        yield (
            "Withheld levels were tested as one, against the unmerged degrees of freedom, which is "
            "conservative."
        )
    if run.epsilon:
        yield (
            f"All counts carry noise for (ε = {run.epsilon:g}, "
            f"δ = {run.delta:g})-differential privacy."
        )


def _tests_withheld_levels(finding: Finding) -> bool:
    return finding.dof > 0 and any(None in marginal.totals for marginal in finding.marginals)
