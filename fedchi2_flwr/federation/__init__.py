"""A federation in which nobody trusts the server: its files, approvals and protocol.

Sites hold records, analysts ask questions, and a coordinator runs the SuperLink that relays their
messages. Each member has a folder (`member`) with its private keys (`member_keys`). The coordinator
lists everyone's public card in the federation file (`roster`), which each member checks and joins.
A site then answers only a study that a listed analyst has signed, and that its policy and its
operator allow (`approval_screen`, `approvals`, `approval_gate`). The screen has the parts
`screen_columns`, `screen_answers` and `screen_risks`, and holds a study against the site's other
answers (`comparisons`). `exposure` lets sites join and leave, and `restoring` tells a site that its
folder is an old copy.

For the protocol, read `asking` (the analyst), `answering` and `site_run` (a site), and `keeping` (a
keeper). They rest on `signing`, `channel` and `transcript`.

Nothing here imports Flower. `flower.link` carries the messages.
"""
