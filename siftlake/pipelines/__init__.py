"""The implementation of every command: the only layer that combines storage with computation."""
