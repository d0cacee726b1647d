"""Active-learning algorithms. They take and return arrays, and never read a lake."""
