"""Drift detection and the selection of the next student, for the ensembles that have one student."""
