"""Importing the predictions of a model that was trained elsewhere."""
