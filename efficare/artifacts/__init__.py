"""Model artifacts: the bundle, its calibration, and MLflow tracking and registration."""
