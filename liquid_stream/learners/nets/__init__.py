"""The voters' neural nets: inference, training and growth."""
