"""One file for each kind of analysis, and their registry. `docs/contributing.md` adds one.

`analysis` has the class that they all derive from, and `trend` is the one to read first.

Analyses that one command runs form a *family*. It has one plain member, and each other member is
chosen by a setting, its *switch*: `fedchi2 test` runs `Independence`, and with `--trend` it runs
`Trend`. If several switches are set, the first such member in the registry is taken.
"""

from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.analyses.fit import Fit
from fedchi2_flwr.analyses.heterogeneity import Heterogeneity
from fedchi2_flwr.analyses.independence import Independence
from fedchi2_flwr.analyses.regression import Regression
from fedchi2_flwr.analyses.screening import Screening
from fedchi2_flwr.analyses.selection import Selection
from fedchi2_flwr.analyses.stratified import Stratified, StratifiedByColumns
from fedchi2_flwr.analyses.stratified_screening import ScreeningBySite, StratifiedScreening
from fedchi2_flwr.analyses.survival import Survival
from fedchi2_flwr.analyses.table1 import Table1
from fedchi2_flwr.analyses.trend import Trend

ANALYSES: tuple[type[Analysis], ...] = (
    Independence,
    Stratified,
    StratifiedByColumns,
    Trend,
    Table1,
    Regression,
    Survival,
    Screening,
    ScreeningBySite,
    StratifiedScreening,
    Selection,
    Fit,
    Heterogeneity,
)
