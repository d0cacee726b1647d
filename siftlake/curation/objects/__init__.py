"""Finds wrong boxes and mask regions: light out-of-fold heads, and scores that are calibrated on simulated errors."""
