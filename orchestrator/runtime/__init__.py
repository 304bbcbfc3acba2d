"""Processes, and all that touches Ray."""
