"""The active-learning commands: select, skip, outlook, accept and simulate."""
