"""Post-processing of predictions, and export to ONNX."""
