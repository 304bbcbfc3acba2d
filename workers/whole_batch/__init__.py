"""Steps that need the whole batch, though each shard computes only its own rows.

`split.py` traces such a step with **collectives** in it: points at which the shards sum or gather a
tensor. `segments.py` cuts the graph at those points, and `running.py` runs the pieces.
"""
