"""Config of `efficare promote`. CLI flags and help are generated from it, so this module avoids slow imports."""

from dataclasses import dataclass

from efficare.utils.config import require_at_least


@dataclass(frozen=True, kw_only=True)
class PromoteConfig:
    """Point an alias in the registry at a version of the model."""

    version: int | None = None
    """The model version. Defaults to the latest."""
    alias: str = "champion"
    """The alias to set. The version can then be loaded as models:/efficare@ALIAS."""
    tracking_uri: str | None = None
    """The MLflow tracking URI. Defaults to MLFLOW_TRACKING_URI, or else mlflow.db in the working directory."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "version")
