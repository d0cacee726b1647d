"""File listing, escaping of names, and matching of names in users' files to samples."""
