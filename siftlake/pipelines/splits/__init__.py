"""Assigns the samples of a lake to groups and splits, for `split` and for every command that needs them."""
