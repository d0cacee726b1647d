"""Training procedures: linear probes, staged fine-tuning, head retraining and region SVMs."""
