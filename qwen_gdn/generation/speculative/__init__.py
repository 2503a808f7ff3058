"""Speculative decoding: the drafters, the rounds that verify their drafts, and how many drafts a round takes."""
