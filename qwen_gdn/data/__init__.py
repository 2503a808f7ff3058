"""Reads data without a tokenizer: `sources` finds the files, `readers` their rows, and `records` what a row means."""
