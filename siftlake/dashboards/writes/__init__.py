"""The one path by which the dashboard changes a lake. `log.apply_write` is its entry point."""
