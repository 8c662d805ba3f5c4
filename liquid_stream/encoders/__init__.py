"""Frozen encoders, which convert a column of images or texts to a column of vectors."""

from .column_encoders import ColumnEncoders
from .encoder import Encoder
from .loading import load_encoder

__all__ = ["ColumnEncoders", "Encoder", "load_encoder"]
