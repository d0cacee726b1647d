"""Promptable segmentation with SAM 2: outlines from clicks and boxes, and objects similar to given examples."""
