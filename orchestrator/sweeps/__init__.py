"""Searching a job's settings. A sweep is a run whose process starts other runs."""
