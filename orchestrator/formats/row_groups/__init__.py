"""Reading a file in place, one row group at a time, for `data.stream`.

A row group is a run of rows that can be read without the rest of its file. Parquet has them, and
the readers of the other formats make their own.
"""
