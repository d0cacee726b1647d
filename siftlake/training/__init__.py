"""Networks, trainers and metrics for classification, segmentation and detection. They work on arrays, not lakes."""
