"""The learned state behind `LiquidClassifier`, and its training and prediction pipelines."""
