"""Model evaluation: metrics with confidence intervals, subgroups, alerts, drift, the audit and baselines."""
