"""EffiCare: hourly ICU predictions from every charted event."""

from pathlib import Path
from typing import TYPE_CHECKING

from efficare.utils.errors import InputError

if TYPE_CHECKING:
    from efficare.inference.model import Model

__all__ = ["InputError", "load_model"]


def load_model(model: str | Path, tracking_uri: str | None = None) -> Model:
    """Load a model from a bundle directory or an MLflow URI such as models:/efficare@champion."""
    from efficare.inference.model import Model  # deferred, because importing torch slows CLI startup

    return Model(model, tracking_uri)
