"""Users' files as Arrow tables. Checking a job and preparing its data both read through here."""
