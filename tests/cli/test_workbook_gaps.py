"""A sheet with a stray cell far away reads as it would without one."""

import pytest
import xlsxwriter


def write(stray, merged, options):
    with xlsxwriter.Workbook("site.xlsx", options) as book:
        sheet = book.add_worksheet()
        sheet.write("C2", "A title")
        for line in range(5, 45):
            is_header = line == 5
            sheet.write(f"E{line}", "colour" if is_header else f"r{line % 2}")
            if line == 20:
                sheet.write_formula("AB20", "=NA()", None, "#N/A")
            else:
                sheet.write(f"AB{line}", "size" if is_header else line % 3)
            sheet.set_row(line, options={"hidden": line == 30})
        if merged:
            sheet.merge_range("E46:E47", "r0")
        sheet.write_blank("B900", None, book.add_format({"bold": True}))
        if stray:
            sheet.write(stray, " ")


@pytest.mark.parametrize(
    ("merged", "options", "flags", "words"),
    [
        (False, {}, (), "header on row 5"),
        (False, {"constant_memory": True}, ("--hidden-rows", "skip"), "38 records"),
        (True, {}, ("--header-row", 5), "merged from row 46"),
    ],
)
def test_lines_errors_hidden_rows_and_merged_cells_keep_their_places(
    cli, merged, options, flags, words
):
    outputs = []
    for stray in (None, "XFD5000"):
        write(stray, merged, options)
        done = cli("check", "site.xlsx", *flags)
        outputs.append(done.stdout + done.stderr)
    assert outputs[0] == outputs[1]
    assert words in outputs[0]
    assert merged or "#N/A" in outputs[0]
