"""What release 0.1 (commit 0fb717d) did, so that a program written for it goes on working.

These modules import only the public API, the command line's `main` and `app`, and the bundled
ClientApp. Never edit `samples` or `recorded`: a deliberate change of wording goes into
`comparison.CORRECTIONS`.
"""
