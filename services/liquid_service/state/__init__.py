"""The state that the trainer derives from the log, and its serialization."""
