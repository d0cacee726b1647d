"""Permanent removal of samples and data sets."""
