"""From a site's file or DataFrame to counted records.

A misread file gives a wrong p-value and no error. So this package does two things: it reads the
file, and it checks that the rows really are one record each.

The way from a file to counts
-----------------------------
`reader.read` is the way in. It takes a source, the columns that a study needs (`records.Wanted`)
and the operator's settings (`study.origin.Reading`). Say that a study wants sex and smokes::

    Clinic export           step 2: a title, so it is passed over
    id;Sex;smokes           step 2: the header
    1;F;no                  step 4:   Sex  smokes  weight
    2;M;yes                           F    no      2
    3;F;no                            M    yes     1

1. `reader` tells the format from the file's first bytes, and calls that format's reader.
2. That reader finds the header (`header`), and takes the first rows below it (`preview`).
3. `layout` judges from this preview which rows and columns to read.
4. The reader reads those columns into a `records.Records`, in the names and codes of the site's
   `mapping`. Each row has a weight, the number of records that it stands for. Equal rows may be
   merged, as here, where that saves memory.
5. `reader` applies a column of counts, if there is one (`count_column`), and looks for rows of
   totals (`totals`).

The cells are still as the file has them (`column_cells`). `site.typed_frame` parses each column
once, as numbers, dates or labels, and `site.counting` fills the tables.

Readers, by format
------------------
=================  ================================================================================
`delimited`        CSV and its relatives, which Polars parses. `quoting`, `text_blocks` and
                   `text_records` see to it that no irregular row is misread.
`workbook`         Excel and OpenDocument. `sheet_markup` finds hidden rows, error cells and
                   percentages, and `sheet_gaps` copes with a stray cell far away. Both open the
                   file with `xlsx`.
`statistical`      SPSS, Stata and SAS, with `value_labels`, `stored_times` and `short_numbers`.
`polars_frames`    Parquet, and Polars DataFrames.
`frames`           pandas DataFrames, and dicts of columns.
`hugging_face`     Hugging Face Datasets.
=================  ================================================================================

`cell_rows` has what text files and sheets share. `conversion` takes a column from any library,
`values` turns a stored number or date into text, and `numbers` recognises a number in text.
`mapping` gives a column its `notation`, whose format for dates `date_formats` checks.

A site that answers from a data release reads its allowed columns once, into a `frozen_copy`, which
`copy_file` stores. `shape_signs` keeps for it what the heuristics saw in the other columns.

Heuristics
----------
Each module shows a file that triggers its heuristic, and one that must not.

=================  ================================================================================
`extra_headers`    A second header, such as question texts or units.
`counts_shape`     A file of counts given as records, or survey weights given as counts.
`totals`           Rows of totals, and footers.
`row_patterns`     Several rows for one person, and merged cells saved as blanks.
`workbook`         Hidden rows, error cells and merged cells in a sheet.
=================  ================================================================================

What would almost surely give a wrong result is refused, with a `RecordsError` that names the
setting that settles it. What only might is a data issue (`study.data_issues.DataIssue`), which
travels with the records and becomes a warning. The checks that depend on the study's variables,
such as the one for codes for missing values, start from `site.inspection`.

Two rules for any change
------------------------
- At a deployed site, the names in a study must not steer how the file is read. Otherwise an
  analyst could learn about the records from whether reading succeeds. `header` has the example.
- One record may cause or end a refusal, but must not change how another record is read.
  Differential privacy relies on that. So a heuristic refuses or warns, and does not repair.
"""
