"""A cluster that this machine is no node of, reached through Ray's HTTP API."""
