"""Repeatable experiments on label noise, transfer between sites, and synthetic samples."""
