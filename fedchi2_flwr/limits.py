"""Sizes past which input is refused. `docs/reference.md` lists them for users."""

# Clients. In a sum of two, each could work out the other's part.
MIN_CLIENTS = 3
MAX_CLIENTS = 2**20
# Together with MAX_CLIENTS this keeps every sum of counts below 2^60.
MAX_RECORDS_PER_CLIENT = 10**12
MAX_MESSAGE_BYTES = 256 * 2**20

# Studies and their tables.
MAX_LEVELS = 10_000
MAX_CELLS = 25_000_000
MAX_LABEL_BYTES = 128
MAX_MIN_CELL = 1_000
MAX_CONDITIONS = 100
# Discovery numbers the columns in 16 bits.
MAX_COLUMNS = 65_536
MAX_COLUMNS_IN_PAIRS = 500

# Formulas. Parts and depth are counted with the derived variables that a formula uses written out.
MAX_DERIVED_VARIABLES = 200
MAX_FORMULA_CHARACTERS = 10_000
MAX_FORMULA_PARTS = 1_000
MAX_FORMULA_DEPTH = 50

# Sketches.
MAX_ENCODING_SIZE = 65_536
DEFAULT_ENCODING_SIZE = 1024
# Method "paper" draws a dense matrix of encoding size × cells at every client.
MAX_DENSE_ENTRIES = 10**9

# Stratified tests.
MAX_STRATA = 10_000
MAX_RECORDS_PER_STRATUM = 10**8
MAX_STRATIFIED_DOF = 1_000
MAX_SEALED_STRATIFIED_DOF = 200
# The keepers' work, which is dof² (strata + dof) for each table.
MAX_SEALED_STRATIFIED_WORK = 10**7

# Strata, trend and comparing sites under min_cell, which the keepers calculate.
MAX_RECORDS_UNDER_SEAL = 10**8
MAX_CELLS_UNDER_SEAL = 10_000
MAX_STRATIFIED_CELLS_UNDER_SEAL = 100
# A table's work is cells³ and a fixed amount. Each stratum of columns adds cells² and another.
MAX_STRATIFIED_WORK_UNDER_SEAL = 2 * 10**6
WORK_OF_A_TABLE_UNDER_SEAL = 10_000
WORK_OF_A_STRATUM_UNDER_SEAL = 400

# Models. The keepers' work grows with the cube of the coefficients.
MAX_COEFFICIENTS = 100
# Models and other analyses that the keepers calculate, in one study.
MAX_PROGRAMS = 100
MAX_RECORDS_IN_A_MODEL = 10**9

# Survival curves. The keepers' work grows with the curves, and with the square of the times.
MAX_CURVES = 20
MAX_CURVE_TIMES = 25

# Files of records.
MAX_HEADER_ROW = 100_000
MAX_LINE_CHARACTERS = 2**24
MAX_SHEET_CELLS = 50_000_000
MAX_WORKBOOK_BYTES = 2**31
MAX_FILE_COLUMNS = 1_000_000

# Files of settings.
MAX_SETTINGS_BYTES = 64 * 2**20
MAX_NESTING = 32
