"""What a result keeps of where it came from: the date, the version and the whole study."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.study.settings import flattened
from fedchi2_flwr.version import VERSION


def provenance(study: Study) -> dict[str, Any]:
    """Return a result's fields `date`, `version` and `study`."""
    date = datetime.now(UTC).date().isoformat()
    return {"date": date, "version": VERSION, "study": _as_study_file(study)}


def _as_study_file(study: Study) -> dict[str, Any]:
    """Return the settings as a study file would hold them, in JSON types."""
    analyses = [
        {"analysis": analysis.asked_as, **flattened(analysis)} for analysis in study.analyses
    ]
    settings: dict[str, Any] = analyses[0] if len(analyses) == 1 else {"analyses": analyses}
    settings |= flattened(study.common)
    # A path says nothing of the study.
    settings.pop("ledger", None)
    settings.pop("variables", None)
    definitions = _declared_variables(study)
    if definitions:
        settings["variables"] = definitions
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
    return plain


def _declared_variables(study: Study) -> dict[str, Any]:
    """Return the definitions by name. Levels found in the data may be rare, so those stay out."""
    definitions: dict[str, Any] = {}
    for variable in study.common.counting.variables:
        is_found = variable.name in study.common.found_in_data
        if is_found and variable.formula is None:
            continue
        fields = msgspec.to_builtins(variable)
        if is_found:
            fields.pop("levels", None)
        if variable.formula:
            fields["formula"] = str(variable.formula)
        definitions.setdefault(fields.pop("name"), fields)
    return definitions
