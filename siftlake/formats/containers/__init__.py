"""Files that hold many images: zip and tar archives, WebDataset shards, and Hugging Face Parquet and Arrow files."""
