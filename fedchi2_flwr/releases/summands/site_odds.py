"""For 2×2 tables stratified by site: the odds ratio's interval, and Breslow and Day's test.

A site's terms of both depend on the common odds ratio, Σ ad/n over Σ bc/n. So there are two rounds.
The prelude, `DiagonalProducts`, opens those two sums, and the server announces them. `SiteOdds`
then sends all that `SiteStrata` does, followed by the `OddsTerms` of each 2×2 table.

The last two terms share a word. The number of strata is its whole part, and their sparseness, which
is rounded to a few steps, is in its lowest bits. A site that may not tell its sparseness puts a
large random number there. That shows that a score is missing, and hides the other sites' sum.
"""

import math
import secrets
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from typing_extensions import override

from fedchi2_flwr import limits
from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases.protections.blurred.blur import Blur, BlurredTerm
from fedchi2_flwr.releases.protections.blurred.blurred_sum import BlurFor, BlurredSummand
from fedchi2_flwr.releases.scope import Scope, Subtotal
from fedchi2_flwr.releases.summands.site_strata import (
    SiteStrata,
    StrataSums,
    deviation_noise,
    fixed_point,
    informative_strata,
    two_by_two_terms,
)
from fedchi2_flwr.stats.mantel_haenszel import OddsTerms, odds_terms
from fedchi2_flwr.stats.sparse_strata import most_sparseness
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import Question, SiteCounts, Table

# The proportion by which a site blurs its terms.
_NOISE = 1e-3
# With few sites that have fewer records than this on average, Breslow and Day's terms would single
# out their tables. Real sites then leave those out, and blur the interval's term by ROUGH_NOISE.
_AMPLE_RECORDS_BY_SITES = {3: 250, 4: 60, 5: 25}
ROUGH_NOISE = 0.15

# A site rounds its sparseness to a multiple of this, so that the digits say little of its table.
_SPARSENESS_STEP = 1 / 8

_TERM_COUNT = len(OddsTerms._fields)
_WORD_COUNT = _TERM_COUNT - 1
_PRELUDE_COUNT = 3

_ODDS_AND_RECORDS = Template(
    "odds-and-records",
    "the common odds ratio and the number of records",
    brief="sums over the sites",
)
_ODDS_TERMS = Template(
    "odds-terms",
    "five sums for its interval and for the Breslow–Day test, with a rough score of how sparse the "
    "strata are",
    brief="sums over the sites",
)


class DiagonalProducts(BlurredSummand):
    """For each 2×2 table, a site's records and its terms of Σ ad/n and Σ bc/n.

    The next round sends the last two again with the same blur, so the repeat shows nothing more.
    """

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return (_ODDS_AND_RECORDS(),)

    @override
    def length(self, scope: Scope) -> int:
        return _PRELUDE_COUNT * len(_two_by_two_tables(scope))

    @override
    def blurred_values(self, scope: Scope, site: SiteCounts, blur_for: BlurFor) -> Counts:
        values = []
        for stack in site.stacks(_two_by_two_tables(scope)):
            products = np.zeros(2)
            for stratum in informative_strata(stack):
                products += two_by_two_terms(stratum, blur_for(stratum))[2:]
            values += [stack.sum(), *fixed_point(scope.quorum.started).encode(products)]
        return np.array(values, np.int64)


class SiteOdds(SiteStrata):
    """The sums of `SiteStrata`, and a site's `OddsTerms` under the announced odds ratios."""

    @override
    def reveals(self, question: Question) -> tuple[Notice, ...]:
        return *super().reveals(question), _ODDS_TERMS()

    @override
    def length(self, scope: Scope) -> int:
        return super().length(scope) + _WORD_COUNT * len(_two_by_two_tables(scope))

    @override
    def blurred_values(self, scope: Scope, site: SiteCounts, blur_for: BlurFor) -> Counts:
        parts = [super().blurred_values(scope, site, blur_for)]
        for table, common in _announced_odds(scope).items():
            (stack,) = site.stacks([table])
            # A virtual site has no secret, and nothing to hide from the analyst.
            in_full = common.has_ample_records or site.secret is None
            terms = np.zeros(_TERM_COUNT)
            if common.ratio:
                for stratum in informative_strata(stack):
                    terms += _blurred_terms(stratum, common.ratio, in_full, blur_for(stratum))
            if in_full and not site.tells_sparseness:
                terms[-1] = math.nan
            parts.append(_encoded(OddsTerms(*terms), scope.clients, len(stack)))
        return np.concatenate(parts)

    @override
    def decode(self, total: Subtotal) -> list[StrataSums]:
        scope = total.scope
        sums = dict(zip(scope.tables, super().decode(total), strict=True))
        lines = total.plain[super().length(scope) :].reshape(-1, _WORD_COUNT)
        for (table, common), words in zip(_announced_odds(scope).items(), lines, strict=True):
            if common.ratio:
                terms = _decoded(words, scope.clients, scope.question.block(table).layers)
                sums[table] = replace(sums[table], odds_terms=terms)
        return list(sums.values())


class _AnnouncedOdds(NamedTuple):
    # It is 0 for a table that has no odds ratio.
    ratio: float
    has_ample_records: bool


def _two_by_two_tables(scope: Scope) -> list[Table]:
    return [table for table in scope.tables if scope.question.block(table).dof == 1]


def _announced_odds(scope: Scope) -> dict[Table, _AnnouncedOdds]:
    tables = _two_by_two_tables(scope)
    if len(scope.announced) != _PRELUDE_COUNT * len(tables) or scope.announced.min(initial=0) < 0:
        raise MessageError("the odds ratios do not fit the question")
    ample = _AMPLE_RECORDS_BY_SITES.get(scope.clients, 0) * scope.clients
    lines = scope.announced.reshape(-1, _PRELUDE_COUNT).tolist()
    return {
        table: _AnnouncedOdds(ad / bc if bc else 0.0, has_ample_records=records >= ample)
        for table, (records, ad, bc) in zip(tables, lines, strict=True)
    }


def _blurred_terms(stratum: Counts, ratio: float, in_full: bool, blur: Blur) -> Reals:
    """Return one stratum's `OddsTerms`. Unless `in_full`, all but the interval's term are zero."""
    terms = odds_terms(stratum[None], ratio)
    if not in_full:
        rough = blur.apart(BlurredTerm.ROUGH_ODDS).in_proportion(np.array(terms[:1]), ROUGH_NOISE)
        return np.append(rough, np.zeros(_TERM_COUNT - 1))
    fine = blur.apart(BlurredTerm.FINE_ODDS)
    # Tarone's correction is small, so its two sums, the third and the fourth, can be rough. The
    # last two terms are opened as whole numbers.
    proportions = np.array([_NOISE, _NOISE / 2, 0, 10 * _NOISE, 0, 0])
    values: Reals = np.array(terms) * (1 + proportions * fine.uniform((_TERM_COUNT,)))
    values[2] += deviation_noise(stratum, terms.variance, _NOISE, fine)
    return values


def _encoded(terms: OddsTerms, clients: int, layers: int) -> Counts:
    """Return a site's words for one table. A sparseness of NaN is one that it does not tell."""
    encoding = fixed_point(clients)
    bound = limits.MAX_RECORDS_PER_STRATUM
    words = encoding.encode(np.clip(terms[:_WORD_COUNT], -bound, bound))
    # The sites' steps must not carry into the number of strata.
    room = (2**encoding.bits - 1) // clients
    if math.isnan(terms.sparseness):
        words[-1] += room - secrets.randbelow(room // 2 + 1)
    else:
        most = min(_decisive_steps(clients, layers), room)
        words[-1] += round(min(most, terms.sparseness / _SPARSENESS_STEP))
    return words


def _decoded(words: Counts, clients: int, layers: int) -> OddsTerms:
    """Return one table's sums. The sparseness is NaN if some site did not tell its own."""
    encoding = fixed_point(clients)
    spread, squares, deviation, variance = encoding.decode(words[:-1]).tolist()
    strata, steps = divmod(int(words[-1]), 2**encoding.bits)
    is_told = steps <= clients * _decisive_steps(clients, layers)
    sparseness = steps * _SPARSENESS_STEP if is_told else math.nan
    return OddsTerms(spread, squares, deviation, variance, strata, sparseness)


def _decisive_steps(clients: int, layers: int) -> int:
    """Return how many steps rule the test out on their own. More would only describe the site."""
    return math.ceil(most_sparseness(clients * layers) / _SPARSENESS_STEP)
