"""Image generation by diffusion, and the evaluation of generated images. Nothing here reads a lake."""
