"""Proposed outlines, objects and masks: how `propose` makes and stores them, and how `accept` decides on them."""
