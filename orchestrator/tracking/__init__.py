"""Sending a run's settings and metrics to an experiment tracker."""
