"""The leaf that everything may import: the job spec, the role protocols and the run folder."""
