"""The last step of every run, on the analyst's side: local notes, and the ledger."""

from collections.abc import Sequence

from fedchi2_flwr.analyses.common.cautions import without_lone_labels
from fedchi2_flwr.engine.runner import gathered
from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.results.ledger import Saffron, entered
from fedchi2_flwr.results.types import AnyResult
from fedchi2_flwr.study.remarks import is_from_a_site


def open_ledger(study: Study) -> Saffron | None:
    """Call this before the run too, since a result must not go unrecorded."""
    rate = study.common.error_rate
    return None if rate.ledger is None else Saffron(rate.alpha, ledger=rate.ledger)


def finished(result: AnyResult, study: Study, notes: Sequence[Notice] | None = None) -> AnyResult:
    """`notes` are from local files, and take the place of what their virtual sites remarked."""
    stream, parts = open_ledger(study), []
    for analysis, part in zip(study.analyses, result.parts, strict=True):
        noted = part
        if notes is not None:
            local = without_lone_labels(notes, part)
            said = {(n.code, n.values.get("column")) for n in local}
            noted = part.without_notices(
                n
                for n in part.notices
                if is_from_a_site(n) or (n.code, n.values.get("column")) in said
            ).with_notices(before=local)
        parts.append(entered(noted, stream) if stream and analysis.suits_a_ledger else noted)
    return gathered(parts)
