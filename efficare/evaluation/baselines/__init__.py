"""Logistic regression and gradient boosting baselines on window features."""
