"""The commands `label`, `annotate` and `classes`, and the import of labels, boxes and masks into the lake."""
