"""Segmentation masks stored as image files."""
