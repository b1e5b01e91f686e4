"""What every result can do, and what each kind of result has to supply for that.

A new kind subclasses `ResultPart`, and joins the union `AnalysisResult`. Its dataclass fields are
its JSON. From its `findings`, `chapter`, `methods_sentences` and `sheet_rows` follow its text, its
report, its files and its place in a study. `with_excluded` is how it takes the count of records
that were left out.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import msgspec
from typing_extensions import override

from fedchi2_flwr.callers import Caller, reworded
from fedchi2_flwr.render import html, markdown, spreadsheet, terminal
from fedchi2_flwr.render.document import (
    MARKDOWN,
    PAGE,
    TERMINAL,
    AppendixFigure,
    Chapter,
    Printout,
    Report,
    Room,
)
from fedchi2_flwr.render.spreadsheet import Sheet, SheetRow
from fedchi2_flwr.results import methods_text, run_text
from fedchi2_flwr.results.finding import Finding, RecordBounds, bounds_left_out
from fedchi2_flwr.results.run_record import RunRecord
from fedchi2_flwr.text import for_stdout, joined

RESULT_FORMAT = 1


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(RunRecord):
    """The result of one analysis or of a whole study: a frozen value that can show itself."""

    # The tag by which stored JSON finds its class again.
    kind: ClassVar[str]

    @property
    def parts(self) -> Sequence["ResultPart"]:
        """The result of each analysis."""
        raise NotImplementedError

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One row for each test in the result."""
        raise NotImplementedError

    @property
    def heading(self) -> str:
        """What stands above the result, wherever it is shown."""
        return self.words.title

    def sheet_rows(self) -> list[SheetRow]:
        """Return the numbers as the rows of a spreadsheet, with no rounding for print."""
        raise NotImplementedError

    def appended_columns(self) -> list[SheetRow]:
        """Return further values for each of `sheet_rows`, which must not move its columns."""
        raise NotImplementedError

    def to_text(self, verbose: bool = False) -> str:
        """Return what `print` shows or, if `verbose`, also every warning and the disclosure."""
        return self.text_for(Caller.PYTHON, verbose)

    def text_for(self, caller: Caller, verbose: bool = False) -> str:
        """Return the text with advice that this caller can follow. It is not in the public API."""
        # A result of version 0.1 has no summary, and does not say which warnings call for action.
        printout = self._printout(verbose or not self.summary)
        # Python does not say where a text will go, but `print` most often sends it there.
        return for_stdout(terminal.plain_text(printout, caller))

    def to_html(self) -> str:
        """Return the page that `write_report` writes."""
        return html.page(self._report())

    def to_markdown(self) -> str:
        """Return what `--output` writes to a file whose name ends in .md: every analysis."""
        blocks = [markdown.markdown_chapter(chapter) for chapter in self._chapters(MARKDOWN)]
        facts = run_text.run_facts(self, verbose=False)
        about = [f"{fact.label}: {fact.value}" for fact in facts]
        notes = run_text.without_quiet(self.notes, self)
        if self.summary:
            notes = [*notes, f"Disclosure: {self.summary}"]
        blocks.append(markdown.markdown_list("About this run", [*about, *notes]))
        return "\n".join(filter(None, blocks))

    def to_csv(self) -> str:
        """Return what `--output` writes to a file whose name ends in .csv."""
        rows = self.sheet_rows()
        if self.where:
            rows = [row | {"subgroup": joined(self.where)} for row in rows]
        return spreadsheet.csv_of_sheet(Sheet.of(rows, self.appended_columns()))

    def to_frame(self, library: Literal["pandas", "polars"] = "pandas") -> Any:
        """Return a DataFrame with a row for each test, or for each cell of an opened table."""
        return spreadsheet.data_frame(Sheet.of(self.sheet_rows(), self.appended_columns()), library)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON types, with the format's version."""
        # A field that stored JSON lacked stays absent here, so an override must not count on a key.
        fields = msgspec.json.decode(msgspec.json.encode(self))
        return {"format": RESULT_FORMAT, "kind": self.kind, **fields}

    def to_json(self) -> str:
        """Return the whole result in the form that `result_from_json` reads."""
        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        chapters = []
        for chapter in self._chapters(PAGE):
            warnings = [reworded(warning, Caller.PYTHON) for warning in chapter.warnings]
            chapters.append(replace(chapter, warnings=warnings))
        return html.fragment(chapters, self.summary)

    def _chapters(self, room: Room) -> list[Chapter]:
        """Return each part's chapter, with what no analysis may leave unsaid."""
        chapters = []
        for part in self.parts:
            own = part.chapter(room)
            whole = replace(
                own,
                facts=[*own.facts, *run_text.scope_facts(part)],
                warnings=run_text.without_quiet(part.warnings, part),
                exclusions=list(run_text.all_exclusions(part, own.exclusions)),
            )
            chapters.append(whole)
        return chapters

    def _printout(self, verbose: bool) -> Printout:
        in_full = Printout(
            title=self.heading,
            chapters=self._chapters(TERMINAL),
            run_facts=list(run_text.run_facts(self, verbose)),
            warnings=self.warnings,
            notes=self.notes,
            disclosure=run_text.disclosure_lines(self),
        )
        if verbose:
            return in_full
        return replace(
            in_full,
            warnings=run_text.without_quiet(self.warnings, self),
            notes=run_text.without_quiet(self.notes, self),
            disclosure=(),
            summary=self.summary,
        )

    def _report(self) -> Report:
        quiet = run_text.quiet_texts(self)
        quiet_warnings = [warning for warning in self.warnings if warning in quiet]
        sentences = [sentence for part in self.parts for sentence in part.methods_sentences()]
        return Report(
            title=self.heading,
            chapters=self._chapters(PAGE),
            methods=methods_text.paragraph(self, self.findings, sentences),
            provenance=list(run_text.provenance_facts(self)),
            study=self.study,
            run_facts=list(run_text.run_facts(self, verbose=True)),
            notes=[*quiet_warnings, *self.notes],
            disclosure=run_text.disclosure_lines(self),
            appendix=[figure for part in self.parts for figure in part.appendix()],
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class ResultPart(Result):
    """The result of one analysis, which stands alone or is one part of a study's result."""

    @property
    @override
    def parts(self) -> tuple[Self]:
        return (self,)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Undo `to_dict`. A key that is absent takes its field's default."""
        return msgspec.convert(stored, cls)

    def chapter(self, room: Room) -> Chapter:
        """Describe the answer. The warnings, strata, subgroup and dropouts are added to it."""
        raise NotImplementedError

    def methods_sentences(self) -> Iterable[str]:
        """Say what this analysis did, for a paper's methods section."""
        raise NotImplementedError

    def with_excluded(self, records: int) -> Self:
        """Return a copy that says how many of the `records` in the sites' files it left out."""
        raise NotImplementedError

    @property
    def records_counted(self) -> tuple[int | None, ...]:
        """The n of each table from which `excluded` is worked out, or None where it is withheld."""
        return tuple(finding.known_n for finding in self.findings)

    def with_excluded_bounds(self, records: RecordBounds) -> Self:
        """Do as `with_excluded` does, given only bounds on the number of `records`."""
        bounds = {bounds_left_out(records, n) for n in self.records_counted}
        return replace(self, excluded_bounds=bounds.pop() if len(bounds) == 1 else None)

    @property
    def failure(self) -> str | None:
        """Why the analysis has no answer, if it has none. Alone in a study, that is an error."""
        return None

    def with_alpha(self, alpha: float) -> Self:
        """Return a copy that is worded for the study's error rate, if this kind needs telling."""
        return self

    def appendix(self) -> Sequence[AppendixFigure]:
        """Return the figures for the end of a report."""
        return ()

    def rows_in_study(self) -> list[SheetRow]:
        """Return the rows for a spreadsheet that holds several analyses."""
        return self.sheet_rows()

    @override
    def appended_columns(self) -> list[SheetRow]:
        return [self._strata_column() for _ in self.sheet_rows()]

    def appended_in_study(self) -> list[SheetRow]:
        """Return further values for each of `rows_in_study`."""
        return self.appended_columns()

    def _strata_column(self) -> SheetRow:
        return {"strata": joined(self.stratified_by)} if self.stratified_by else {}
