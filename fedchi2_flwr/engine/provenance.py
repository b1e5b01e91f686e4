"""What a result keeps of where it came from: the date, the version and the whole study."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.study.settings import flattened
from fedchi2_flwr.version import VERSION


def provenance(study: Study) -> dict[str, Any]:
    date = datetime.now(UTC).date().isoformat()
    return {"date": date, "version": VERSION, "study": _as_study_file(study)}


def _as_study_file(study: Study) -> dict[str, Any]:
    common = flattened(study.common)
    # A path says nothing of the study, and levels that were found in the data may be rare.
    common.pop("ledger", None)
    variables = (
        v for v in study.common.counting.variables if v.name not in study.common.found_in_data
    )
    definitions: dict[str, Any] = {}
    for variable in variables:
        fields = msgspec.to_builtins(variable)
        definitions.setdefault(fields.pop("name"), fields)
    common.pop("variables", None)
    analyses = [{"analysis": one.family, **flattened(one)} for one in study.analyses]
    own = analyses[0] if len(analyses) == 1 else {"analyses": analyses}
    settings = own | common | ({"variables": definitions} if definitions else {})
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
    return plain
