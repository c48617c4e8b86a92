"""Readers for CSV, Parquet and workbook tables, split into chunks for distributed processing."""
