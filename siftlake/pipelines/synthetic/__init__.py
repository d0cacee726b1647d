"""The `fill` command: planning, generating, storing and evaluating synthetic training images (fills)."""
