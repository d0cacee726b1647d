"""Training inputs: data sets of resized images, input sizes, and the choice of flip augmentations."""
