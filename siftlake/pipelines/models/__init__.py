"""Trained models: the model classes, loading them, and the `evaluate` and `predict` commands."""
