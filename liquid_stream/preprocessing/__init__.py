"""Feature scaling for the learners."""
