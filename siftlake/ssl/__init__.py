"""Image encoders: inference engines that produce unit vectors, and self-supervised pretraining."""
