"""Offline tuning: searches decisions and knobs, and writes logs that compiling reads."""

from opreg.tuning.tuner import tune

__all__ = ["tune"]
