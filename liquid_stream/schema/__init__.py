"""Conversion of input rows, labels and sample weights to the numeric blocks that the learners take."""
