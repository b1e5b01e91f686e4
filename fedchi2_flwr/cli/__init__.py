"""The `fedchi2` command: options, progress and reports.

`main` declares the commands, and `options` makes their options from the settings of a study. The
analyses do their work in `running`, and `check` and `demo` in the modules of those names. A
federation's commands are in `site_commands`, `federation_commands` and `rehearsal`; `members` holds
what they share, and `groups` loads them when they are needed.
"""
