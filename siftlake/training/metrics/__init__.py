"""Evaluation metrics for each task, with confidence intervals and significance tests."""
