"""The commands that take samples, labels and models out of a lake: `export` and `torch_dataset`."""
