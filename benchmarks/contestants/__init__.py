"""One module per tool, with a function per kind of workload that returns (tokens, seconds)."""
