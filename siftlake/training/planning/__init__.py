"""Choosing the encoder, the resolution and the training mode that suit a time budget."""
