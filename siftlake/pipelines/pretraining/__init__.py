"""The `pretrain` command: self-supervised training of an encoder, and its comparison with the active one."""
