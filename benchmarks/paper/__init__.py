"""The comparison in Blair, Armstrong and Larson, "Liquid Ensemble Selection for Continual Learning" (2024)."""
