"""Quantized weights: one form for every file format (`weight`), its bit-packed form (`compact`), and `rounding`."""
