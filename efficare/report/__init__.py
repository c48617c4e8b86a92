"""The HTML cohort report and the per-stay explanation pages."""
