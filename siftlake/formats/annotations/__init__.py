"""The format-independent annotation types, their geometry, and safe parsing of annotation files."""
