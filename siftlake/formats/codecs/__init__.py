"""A reader and a writer for each annotation format."""
