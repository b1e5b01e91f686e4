"""The papers' experiments and the benchmarks. Each module also runs on its own, with -m."""
