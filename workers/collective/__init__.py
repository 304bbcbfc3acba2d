"""Horovod: its build, its groups, and the ordered sum."""
