"""The mechanisms of Blair, Armstrong and Larson, which delegate whole batches."""
