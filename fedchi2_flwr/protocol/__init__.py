"""Per analysis, what a client sends (`rounds`) and what the server infers (`analyses`). No I/O."""
