"""One module per page, and one per component that pages share."""
