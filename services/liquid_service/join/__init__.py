"""Join rows to labels that arrive later, and release them for learning in event order."""
