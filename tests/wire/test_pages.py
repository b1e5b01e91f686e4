"""The tables of tags, fields, labels and slots in the specification are those of the code."""

import re
from typing import get_args

import msgspec

from fedchi2_flwr import limits
from fedchi2_flwr.federation.roster import Acceptance, Card, Roster
from fedchi2_flwr.flower.link.pieces import Call, CallAnswer
from fedchi2_flwr.releases import scale_check, slots
from fedchi2_flwr.releases.protections.suppressed.mean_suppression import GUARD_ROWS
from fedchi2_flwr.secagg.primitives import Use
from fedchi2_flwr.study import formulas
from fedchi2_flwr.study.formula_parser import parsed_formula
from fedchi2_flwr.study.subgroups import Relation
from fedchi2_flwr.wire import federation_messages, messages
from fedchi2_flwr.wire.codec import PROTOCOL_VERSION, Opaque
from tests.support import ROOT
from tests.wire.generate import FOLDER, maps

INTERNALS = ROOT / "docs" / "internals"
WIRE_FORMAT = (INTERNALS / "wire-format.md").read_text("utf-8")
UPLOADS = (INTERNALS / "uploads.md").read_text("utf-8")


def rows(page, *first_headings):
    """Return the rows, as lists of cells, of every table whose heading begins with these cells."""
    heading = re.escape("| " + " | ".join(first_headings) + " |")
    bodies = re.findall(rf"^{heading}.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    return [line.split("|")[1:-1] for line in "".join(bodies).splitlines()]


def names(cell):
    return re.findall("`([^`]+)`", cell)


def fields_by_name(table):
    return {names(first)[0]: names(second) for first, second, *_ in table}


def fields_of(kind):
    return [field.encode_name for field in msgspec.structs.fields(kind)]


def test_every_message_is_listed_with_its_fields_in_order():
    defined = [*vars(messages).values(), *vars(federation_messages).values(), Call, CallAnswer]
    kinds = [kind for kind in defined if isinstance(kind, type) and Opaque in kind.__bases__]
    in_code = {kind.__struct_config__.tag: fields_of(kind) for kind in kinds}
    assert fields_by_name(rows(WIRE_FORMAT, "Tag", "Fields")) == in_code


def test_every_map_and_release_is_listed_with_its_fields_in_order():
    listed = fields_by_name(rows(UPLOADS, "Map", "Fields"))
    for tag, own in fields_by_name(rows(UPLOADS, "Tag", "Own fields")).items():
        listed[tag] = ["type", "tables", *own]
    for tag, own in fields_by_name(rows(UPLOADS, "Node", "Own fields")).items():
        listed[tag] = ["type", *own]
    assert listed == maps()


def test_every_operator_and_relation_is_listed():
    operators = [name for row in rows(UPLOADS, "Operator", "Operands") for name in names(row[0])]
    assert sorted(operators) == sorted(formulas.SIGNATURES)
    relations = [name for row in rows(UPLOADS, "`relation`") for name in names(row[0])]
    assert sorted(relations) == sorted(get_args(Relation))


def test_the_example_of_a_formula_is_its_encoding():
    ((text, encoded),) = re.findall(r"So `(.*)` is:\n\n```json\n(.*)\n", UPLOADS)
    assert msgspec.json.decode(encoded, type=formulas.Formula) == parsed_formula(text)
    assert msgspec.json.encode(parsed_formula(text)).decode() == encoded.replace(" ", "")


def test_the_counts_of_flags_and_rows_are_those_of_the_code():
    assert f"begins with {len(slots.FAULTS)} + N flags" in UPLOADS
    assert f"any of the {len(slots.FAULTS)} [fault flags]" in WIRE_FORMAT
    assert f"F = {len(slots.FILE_ISSUES)} + {len(slots.COLUMN_ISSUES)}N + H" in UPLOADS
    assert f"in the order of the names: {scale_check.BANDS} flags" in UPLOADS
    assert f"{GUARD_ROWS} rows of guards" in UPLOADS


def test_the_limits_of_a_formula_are_those_of_the_code():
    assert f"at most {limits.MAX_DERIVED_VARIABLES} derived variables" in UPLOADS
    assert f"at most {limits.MAX_FORMULA_PARTS:,} nodes" in UPLOADS
    assert f"at most {limits.MAX_FORMULA_DEPTH} operations" in UPLOADS


def test_the_federation_files_fields_are_listed_in_order():
    in_code = {
        "Roster": fields_of(Roster),
        "Acceptance": fields_of(Acceptance),
        "Card": fields_of(Card),
    }
    assert fields_by_name(rows(WIRE_FORMAT, "Map", "Fields")) == in_code


def test_every_label_of_a_key_is_listed():
    listed = fields_by_name(rows(WIRE_FORMAT, "Label", "Numbers"))
    assert set(listed) == {use.value.decode() for use in Use}


def test_the_names_of_a_federations_steps_are_listed():
    (sentence,) = re.findall("A step's name is (.*)", WIRE_FORMAT)
    assert names(sentence) == list(get_args(federation_messages.StepName))


def test_every_flag_is_listed_in_its_slot():
    faults = [(int(word), *names(fault)) for word, fault, _ in rows(UPLOADS, "Word", "Fault")]
    assert faults == list(enumerate(fault.name for fault in slots.FAULTS))
    issues = rows(UPLOADS, "Slot", "Issue of a file")
    for column, series in [(1, slots.FILE_ISSUES), (2, slots.COLUMN_ISSUES)]:
        listed = [(int(row[0]), name) for row in issues for name in names(row[column])]
        assert listed == list(enumerate(issue.name for issue in series))


def test_every_file_of_vectors_is_listed():
    listed = fields_by_name(rows(WIRE_FORMAT, "File", "Shows"))
    assert set(listed) == {path.name for path in FOLDER.iterdir()}


def test_the_pages_name_this_version():
    protocol = (INTERNALS / "protocol.md").read_text("utf-8")
    assert f"protocol version {PROTOCOL_VERSION}" in protocol
    assert f"protocol version {PROTOCOL_VERSION}" in WIRE_FORMAT
    assert f'"fedchi2/{PROTOCOL_VERSION}/{{run id}}/"' in WIRE_FORMAT
    assert f'["fedchi2 federation", {PROTOCOL_VERSION}]' in WIRE_FORMAT
