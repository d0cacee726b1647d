"""The command `ingest`: reading images and videos, identifying them with samples, and importing their labels."""
