"""Do the sites differ in their class shares? Pearson's test of site × class."""

import math

from scipy import special

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.analyses.subject import marginal_of
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.protocol.rounds.sites import ClassTotals, Deviations
from fedchi2_flwr.stats.results import Chi2Result

_FEW_DOF = 4


def test(question: Question, run: Run) -> Steps[Chi2Result]:
    first = ClassTotals(question=question)
    pooled = yield from run.ask(first)
    run.clients_learned(*first.reveals)
    marginal = marginal_of(question, question.blocks[0].y, pooled.plain)
    classes, n = len(marginal.levels), sum(marginal.totals)
    if classes < 2:
        raise InputError("comparing sites needs at least two classes with records")
    request = Deviations(
        question=question,
        totals=tuple(pooled.plain.tolist()),
        clients=pooled.clients,
        resolution=run.study.resolution,
    )
    request.fixed_point()
    total = yield from run.ask(request)
    statistic, (sites, below_five, below_one) = request.statistic(total), total.plain[1:].tolist()
    if sites > total.clients:
        raise InputError("a site's data changed between the rounds")
    if sites < 2:
        raise InputError("comparing sites needs at least two sites with records")
    dof = reference_dof = (sites - 1) * (classes - 1)
    if total.clients < pooled.clients:
        # The shares were fitted to more sites than are in the sum, so not all their dof come off.
        reference_dof += classes - 1
        run.warn(
            "Clients left after the class shares were fixed. The statistic compares the rest with "
            "the shares of all, n counts all, and the p-value is conservative."
        )
    if sparse := below_one > 0 or below_five > sites * classes / 5:
        run.warn(
            f"The asymptotic p-value is unreliable here: {below_five:,} of {sites * classes:,} "
            "expected counts are below 5. It cannot be simulated without the sites' sizes."
        )
    if dof <= _FEW_DOF:
        run.warn_of_exposure(
            "With so few sites and classes, a server that knows the sites' sizes can narrow down "
            "their class counts from the statistic. A coarser --resolution helps."
        )
    pvalue = float(special.chdtrc(reference_dof, statistic))
    return Chi2Result(
        method="heterogeneity",
        statistic=statistic,
        pvalue=pvalue,
        dof=dof,
        n=n,
        cramers_v=min(math.sqrt(statistic / (n * (min(sites, classes) - 1))), 1),
        reliable=not sparse,
        pvalue_method="asymptotic",
        pvalue_asymptotic=pvalue,
        tested=statistic,
        reference_dof=reference_dof,
        resolution=run.study.resolution,
        marginals=(marginal,),
        **run.notes(),
    )
