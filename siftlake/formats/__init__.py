"""Readers and writers of users' files: directory layouts, label tables, annotation formats and embedding files."""
