"""Carries masks and objects from a labelled frame to the frames around it."""
