"""`data.stream`: training on files where they are, with no prepared copy.

One worker first scans the sources (`scan.py`), and the run keeps that index (`index.py`). Each
shard then follows its own sequence of row groups (`order.py`), a window at a time (`reader.py`).
"""
