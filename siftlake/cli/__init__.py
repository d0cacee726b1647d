"""The command line: parses the arguments, calls one command, and prints its result."""
