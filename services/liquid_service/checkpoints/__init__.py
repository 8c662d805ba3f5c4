"""Save, recover and roll back the trainer's state."""
