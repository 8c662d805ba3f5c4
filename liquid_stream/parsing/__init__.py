"""Parse values, labels and rows from every supported input format."""
