"""`fedchi2 check`: how a site's file is read, and what a study would get from it. Offline."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedchi2_flwr.data import counting
from fedchi2_flwr.data.policy import Policy, read_policy
from fedchi2_flwr.data.reader import read
from fedchi2_flwr.data.records import Reading, Records, Wanted
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.flower.strategy import split_settings
from fedchi2_flwr.protocol import analyses
from fedchi2_flwr.protocol.analyses.subject import subject_of
from fedchi2_flwr.protocol.question import Question, Variable
from fedchi2_flwr.protocol.rounds.base import Request
from fedchi2_flwr.protocol.rounds.plain import plain_total
from fedchi2_flwr.protocol.study import Study, parse
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.text import listing, printable

_MOST_LEVELS_SHOWN = 40


def check(path: Path, options: dict[str, Any]) -> None:
    """Print the findings. Raise SiteError where a deployed site would refuse."""
    reading = parse(Reading, {k: options.pop(k) for k in Reading.__struct_fields__ if k in options})
    policy = read_policy(options.pop("policy")) if "policy" in options else Policy()
    wants_study = options.keys() - {"missing", "max_levels"}
    study, federation = split_settings(options.pop("study", None), options)
    if not wants_study:
        _show(_overview(read(path, Wanted(), reading), study))
        return
    question = subject_of(study).question()
    records = read(path, counting.wanted_by(question), reading)
    _show(_heading(records))
    for variable in question.variables:
        _show(_levels(records, variable, question))
    _show(["", "In this study, under the site's policy:"])
    for request in _rehearse(records, study, federation.quorum(policy.min_clients)):
        policy.check(request)
        size, revealed = request.layout().bytes, " and ".join(request.reveals)
        _show([f"  The site uploads {size:,} masked bytes. The server learns {revealed}."])
    _show([f"  Every sum covers at least {policy.min_clients} sites. The site would take part."])


def _rehearse(records: Records, study: Study, quorum: Quorum) -> Iterator[Request]:
    """Yield the study's requests, as if the other sites had no records."""
    source = counting.RecordSource.holding(records)
    empty = counting.RecordSource.holding(records.take(records.weights[:0], records.weights[:0]))
    steps = analyses.analyse(study, quorum)
    request = next(steps)
    while True:
        yield request
        if request.final:
            request.contribute(source)
            return
        try:
            request = steps.send(plain_total(request, [source, *[empty] * (quorum.started - 1)]))
        except SiteError:
            raise
        except InputError as error:
            _show([f"  The later rounds depend on the other sites: on its own, {error}."])
            return


def _heading(records: Records) -> list[str]:
    return [
        f"{records.origin}: {records.weights.sum():,} records",
        *(f"  {n}" for n in records.notes),
    ]


def _overview(records: Records, study: Study) -> Iterator[str]:
    yield from _heading(records)
    question = Question(missing=study.missing)
    for column in records.columns:
        try:
            variable = Variable(column.name)
            missing = counting.label_counts(records, variable, question).get("", 0)
            labels = counting.releasable_labels(records, variable, question, study.max_levels)
            verdict = f"{len(labels)} levels ({listing(sorted(labels))}), {missing:,} missing"
        except InputError as error:
            verdict = str(error).removeprefix(f"{records.origin}: ")
        yield f"  {column.name}: {verdict}"
    yield "Name columns with -x and -y, or pass --study, to see what a study would disclose."


def _levels(records: Records, variable: Variable, question: Question) -> Iterator[str]:
    if variable.labels:
        codes = counting.level_codes(records, variable, question)
        counts = {x: int(records.weights[codes == i].sum()) for i, x in enumerate(variable.labels)}
        left_out = int(records.weights[codes == counting.MISSING].sum())
    else:
        counts = dict(sorted(counting.label_counts(records, variable, question).items()))
        left_out = counts.pop("", 0)
    yield ""
    yield f"Column {variable.name!r}: {len(counts):,} levels, {left_out:,} records left out"
    for label, count in list(counts.items())[:_MOST_LEVELS_SHOWN]:
        yield f"  {count:>10,}  {label}"
    if len(counts) > _MOST_LEVELS_SHOWN:
        yield f"  and {len(counts) - _MOST_LEVELS_SHOWN:,} more"
    yield from (f"  {note}" for note in counting.merged_spellings(records, variable, question))


def _show(lines: Iterator[str] | list[str]) -> None:
    for line in lines:
        print(printable(line), flush=True)
