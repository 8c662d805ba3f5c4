"""Tables 1 and 2 of Blair, Armstrong and Larson (2024): accuracy in per cent, as (mean, deviation) of 10 trials."""

PUBLISHED_ACCURACIES: dict[str, dict[str, tuple[float, float]]] = {
    "split": {
        "Student-Expert": (91.75, 0.39),
        "k-BAT": (43.27, 3.38),
        "Full Ensemble": (19.28, 0.08),
        "Single Learner": (19.44, 0.05),
        "Avalanche GEM": (95.78, 0.22),
        "Avalanche Replay": (72.95, 1.76),
        "Avalanche MIR": (52.42, 10.00),
        "Avalanche CWR": (19.98, 0.01),
        "Avalanche LwF": (19.37, 0.14),
        "Avalanche MAS": (25.26, 3.18),
        "Avalanche RWalk": (19.43, 0.06),
    },
    "rotated": {
        "Student-Expert": (92.46, 1.39),
        "k-BAT": (74.78, 7.24),
        "Full Ensemble": (59.42, 11.86),
        "Single Learner": (62.29, 11.36),
        "Avalanche GEM": (95.41, 0.60),
        "Avalanche Replay": (75.25, 8.73),
        "Avalanche MIR": (61.97, 11.91),
        "Avalanche CWR": (55.00, 8.06),
        "Avalanche LwF": (70.81, 9.06),
        "Avalanche MAS": (65.78, 7.57),
        "Avalanche RWalk": (67.77, 9.77),
    },
}
