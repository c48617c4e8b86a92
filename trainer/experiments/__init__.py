"""Commands that train many models: cross-validation and ablations."""
