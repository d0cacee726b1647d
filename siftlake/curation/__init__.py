"""Algorithms that check samples and labels, and assign splits. They take and return arrays, and never read a lake."""
