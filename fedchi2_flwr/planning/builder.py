"""A plan in the making. Analyses name their columns here, and share what they have in common."""

from collections.abc import Sequence

from msgspec import structs

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.limits import MAX_COLUMNS
from fedchi2_flwr.releases import assurances
from fedchi2_flwr.releases.catalog import Discovery, NoisyTable1
from fedchi2_flwr.releases.plan import Plan, settled_together
from fedchi2_flwr.releases.protections.noisy.budget import Budget
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.study.labels import canonical, telling_spelling, words
from fedchi2_flwr.study.question import Checks, Question, Table
from fedchi2_flwr.study.study_wide import STANDARD_SEED, StudyWideSettings
from fedchi2_flwr.study.subgroups import parsed
from fedchi2_flwr.study.variables import WHOLE_COHORT, Variable
from fedchi2_flwr.text import listing


class PlanBuilder:
    """Collects the variables of all of a study's analyses, and then makes their one plan.

    A variable is known by its place in the order of first mention, and a table is a tuple of such
    places. After `table("arm", "died")` has returned (0, 1), `table("sex", "died")` returns (2, 1).
    If the sites hold arrays of counts and not records, there are no variables, and the table is ().
    """

    def __init__(self, common: StudyWideSettings) -> None:
        self.common = common
        # The seed fixes public choices. No key or mask depends on it.
        self.seed = STANDARD_SEED if common.seed is None else common.seed

        self._variables: list[Variable] = []
        self._places: dict[str, int] = {}
        self._shape: tuple[int, ...] = ()
        # Whether all layers of the sites' array have the same column totals.
        self.same_totals = False

    @property
    def is_private(self) -> bool:
        """Whether the study is under differential privacy."""
        return self.common.protection.epsilon is not None

    @property
    def min_cell(self) -> int:
        """The study's `min_cell`, or 0 if it hides nothing."""
        protection = self.common.protection
        return (protection.min_cell or 0) if protection.checks_cells else 0

    def budget(self, share: float = 1.0) -> Budget:
        """Return a share of the study's privacy budget, for one of the rounds that spend it."""
        protection = self.common.protection
        return Budget(share * (protection.epsilon or 0), share * protection.delta)

    def pair(self, x: str | None, y: str | None, shape: tuple[int, ...] | None) -> Table:
        """Return the table of two columns, or the sites' own 2-D array."""
        if shape is not None:
            return self.array(shape, 2, names_columns=bool(x or y))
        if not x or not y:
            raise InputError(
                "name two columns with x and y, or give the shape of the sites' tables"
            )
        return self.table(x, y)

    def stratified(self, strata: Sequence[str], table: Table) -> Table:
        """Return the table with the columns `strata` in front. Their levels make its layers."""
        if strata and not table:
            raise InputError("strata are columns, so they need records and not arrays")
        return (*self.table(*strata), *table)

    @property
    def so_far(self) -> Question:
        """The variables that have been named until now, to look up the shape of a table."""
        variables = tuple(self._variables)
        return Question(variables=variables, shape=self._shape, inputs=self._inputs(variables))

    def histogram(self, x: str | None, shape: tuple[int, ...] | None) -> Table:
        """Return the counts of one column, or the sites' own 1-D array."""
        if shape is not None:
            return self.array(shape, 1, names_columns=bool(x))
        if not x:
            raise InputError("this analysis takes one column, named with x")
        return self.table(x)

    def table(self, *names: str) -> Table:
        """Return the table of any number of columns."""
        return tuple(self.column(name) for name in names)

    def array(self, shape: tuple[int, ...], dimensions: int, names_columns: bool) -> Table:
        """Return the table that stands for the sites' own arrays. A study has one shape."""
        if names_columns or self._shape not in ((), shape):
            raise InputError("give either a shape or column names, not both")
        if len(shape) != dimensions:
            raise InputError(f"this analysis needs {dimensions}-D counts, not {shape}")
        if min(shape[-2:]) < 2:
            sides = "two levels" if dimensions == 1 else "two rows and two columns"
            raise InputError(
                f"a test needs at least {sides}, and the counts have the shape {shape}"
            )
        self._shape = shape
        return ()

    def column(self, name: str, may_be_text: bool = False) -> int:
        """Return the place of a column that is counted by category."""
        variable = self.common.counting.variable(name)
        place = self._places.get(canonical(name))
        if variable.vocabulary and not may_be_text:
            raise InputError(f"{name!r} has a vocabulary, which only a screening can search for")
        is_used_as_numbers = place is not None and self._variables[place].numeric
        if variable.numeric or is_used_as_numbers:
            raise _numbers_as_categories(name)
        return self._add(variable) if place is None else place

    def groups(self, name: str | None) -> int:
        """Return the place of the groups' column. Without one, all records make one group."""
        return self.column(name) if name else self._add(WHOLE_COHORT)

    def numbers(self, name: str) -> int:
        """Return the place of a column whose values are summed. Any edges it has are set aside."""
        own = self.common.counting.variable(name)
        if own.levels or own.vocabulary:
            raise InputError(f"{name!r} has declared levels, so it cannot be numeric")
        numeric = Variable(
            own.name,
            aliases=own.aliases,
            missing=own.missing,
            numeric=True,
            formula=own.formula,
            range=own.range,
            outside=own.outside,
        )
        if canonical(name) in self._places and numeric not in self._variables:
            raise _numbers_as_categories(name)
        return self._add(numeric)

    def text(self, name: str, vocabulary: tuple[str, ...]) -> int:
        """Return the place of a column of text, which is searched for each term."""
        if self.common.counting.variable(name).formula:
            raise InputError(f"{name!r} has a formula, and only a column can be searched as text")
        phrases = [term for term in vocabulary if len(words(term)) != 1]
        if phrases:
            raise InputError(
                f"each term must be one word, but the vocabulary has {listing(phrases)}"
            )
        return self._add(Variable(name, vocabulary=vocabulary))

    def variable(self, place: int) -> Variable:
        """Return the definition at a place. It has no levels if they are yet to be discovered."""
        return self._variables[place]

    def need_levels(self, setting: str, table: Table) -> None:
        """Refuse a table with undeclared levels, and name the `setting` that needs them."""
        undeclared = [variable.name for variable in map(self.variable, table) if not variable.size]
        if undeclared:
            raise InputError(
                f"with {setting}, levels must be declared in a study file, and those of "
                f"{listing(undeclared)} are not"
            )

    def finish(self, wanted: Sequence[Release]) -> tuple[Plan, list[int]]:
        """Return the plan, and for each wanted release the place of the one that serves it."""
        counting = self.common.counting
        if self.is_private:
            self.need_levels("epsilon", tuple(range(len(self._variables))))
        where = tuple(parsed(text, self._as_declared) for text in counting.where)
        conditioned = [single.variable for condition in where for single in condition.singles]
        question = Question(
            variables=tuple(self._variables),
            shape=self._shape,
            same_totals=self.same_totals,
            missing=counting.missing,
            # Under differential privacy, an error would show that some record has such a value.
            drop_undeclared=counting.drop_undeclared or self.is_private,
            is_private=self.is_private,
            checks=self._checks(wanted),
            where=where,
            inputs=self._inputs([*self._variables, *conditioned]),
        )
        # `settled` checks the levels, and a summand may rely there on having its shape.
        for release in wanted:
            release.check_tables(question)
        discovery = None
        if question.undeclared:
            discovery = Discovery(max_levels=counting.max_levels, seed=self.seed)
        wanted = settled_together(wanted, None if discovery else question)
        releases, places = _merged(wanted)
        if self.is_private and len(releases) > 1:
            if any(isinstance(release, NoisyTable1) for release in releases):
                raise InputError(
                    "a Table 1 takes all of a study's epsilon, so run it apart from the other "
                    "analyses: with `fedchi2 table1`, or with analysis='table1'"
                )
            raise InputError("epsilon is one budget, so a study's analyses must share one method")
        return Plan(question=question, discovery=discovery, releases=releases), places

    def _inputs(self, users: Sequence[Variable]) -> tuple[Variable, ...]:
        """Return the definitions of all that the users' formulas read."""
        return tuple(inputs_of(users, self._input))

    def _input(self, name: str) -> Variable:
        """Define a formula's input. A column that gets a mean is numeric there too."""
        own = self._as_declared(name)
        place = self._places.get(canonical(name))
        if place is not None and self._variables[place].numeric and not own.edges:
            return self._variables[place]
        return own

    def _as_declared(self, name: str) -> Variable:
        """Define a name for conditions and formulas, which see no levels that were found in data.

        Those are only the subgroup's. A local run puts them before the analyst's own definition.
        """
        variable = self.common.counting.variable(name)
        if variable.name not in self.common.found_in_data:
            return variable
        earlier = (
            own
            for own in self.common.counting.variables
            if own is not variable and canonical(own.name) == canonical(name)
        )
        return next(earlier, structs.replace(variable, levels=()))

    def _checks(self, wanted: Sequence[Release]) -> Checks | None:
        """Choose the checks on the data. They have no noise, so a private study has none."""
        counting = self.common.counting
        if self.is_private or not counting.checks or not self._variables:
            return None
        coded = tuple(
            place
            for place, variable in enumerate(self._variables)
            if self._needs_coding_check(variable)
        )
        # The records in or outside a subgroup, or in a withheld stratum, can be a small count.
        has_strata = any(len(table) > 2 for release in wanted for table in release.tables)
        # So can those that a program leaves out.
        has_program = any(map(assurances.leaves_records_out, wanted))
        has_parts = has_strata or has_program or counting.drop_undeclared or counting.where
        return Checks(records=not (self.min_cell and has_parts), coded=coded)

    def _needs_coding_check(self, variable: Variable) -> bool:
        """Say whether the sites could code the column in different ways without any error."""
        if variable.holds_numbers or variable.vocabulary:
            return False
        if variable.name in self.common.found_in_data:
            return False
        # With declared levels, a site that uses other codes stops the run, unless `other` takes
        # them, or reading joins two codes that differ, such as 22K and 22k.
        if not variable.size or variable.other is not None:
            return True
        return any(map(telling_spelling, variable.labels))

    def _add(self, variable: Variable) -> int:
        place = self._places.setdefault(canonical(variable.name), len(self._variables))
        if place == len(self._variables):
            check_column_count(place + 1)
            self._variables.append(variable)
        elif self._variables[place] != variable:
            raise InputError("the study must name different columns, but names one twice")
        return place


def _numbers_as_categories(name: str) -> InputError:
    return InputError(
        f"{name!r} is numeric, and a study cannot also use it as categories. For those, define a "
        f'variable of another name, with formula = "`{name}`" and its '
        "edges or levels"
    )


def check_column_count(count: int) -> None:
    """Refuse a study with more columns than a plan may hold."""
    if count > MAX_COLUMNS:
        raise InputError(f"a study takes at most {MAX_COLUMNS:,} columns; split it")


def _merged(wanted: Sequence[Release]) -> tuple[tuple[Release, ...], list[int]]:
    """Let releases that differ only in their tables become one, which has each table once.

    Return the releases that are left, and for each wanted one the place of the one that serves it.
    """
    # The keys of the inner dictionaries are an ordered set.
    tables_by_key: dict[Release, dict[Table, None]] = {}
    places = []
    for release in wanted:
        key = structs.replace(release, tables=()) if release.takes_many_tables else release
        tables_by_key.setdefault(key, {}).update(dict.fromkeys(release.tables))
        places.append(list(tables_by_key).index(key))
    releases = [structs.replace(key, tables=tuple(tables)) for key, tables in tables_by_key.items()]
    return tuple(releases), places
