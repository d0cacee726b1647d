"""Job files: sequences of commands that run once or on a cron schedule."""
