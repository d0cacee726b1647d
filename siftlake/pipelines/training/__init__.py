"""The `train` command: loading the training data, fitting candidate models, and selecting the current one."""
