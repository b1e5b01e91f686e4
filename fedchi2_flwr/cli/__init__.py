"""The `fedchi2` command: options, progress and reports."""
