"""What decides: the state machine of a run, and its policies. It needs no Ray."""
