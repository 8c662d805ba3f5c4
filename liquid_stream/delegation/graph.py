"""The delegation graph: `delegates[v]` is the voter to whom v delegates, and a guru delegates to itself."""

import numpy as np

from ..numerics.arrays import Array


def resolve_gurus(delegates: Array) -> Array:
    """Return the guru at the end of each voter's delegation chain."""
    for _ in range(len(delegates).bit_length()):
        delegates = delegates[delegates]
    return delegates


def compute_guru_weights(delegates: Array) -> Array:
    """Return the number of votes that each guru holds, including its own, and 0 for any other voter."""
    return np.bincount(resolve_gurus(delegates), minlength=len(delegates))


def find_active_voters(delegates: Array) -> tuple[int, ...]:
    """Return the indices of the gurus."""
    return tuple([voter for voter, delegate in enumerate(delegates.tolist()) if voter == delegate])
