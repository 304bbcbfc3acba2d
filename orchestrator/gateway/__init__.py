"""The Ray job that acts for a remote client, on a cluster's head."""
