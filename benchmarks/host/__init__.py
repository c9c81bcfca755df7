"""The host's work in a step, which must take less time than a GPU's: python -m benchmarks.host."""
