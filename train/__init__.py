"""Distils a head from a model's own text. Needs the extra `export`."""

import foretree.export  # noqa: F401 (it names the extra, if that is missing)
from foretree.train.trainer import Training, train

__all__ = ["Training", "train"]
