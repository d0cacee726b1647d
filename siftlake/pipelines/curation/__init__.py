"""The commands that check and clean a data set: audit, clean, split and validate."""
