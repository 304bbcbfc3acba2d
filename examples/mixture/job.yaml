model: model.py:build
hparams: {parts: 3}
data:
  train: penguins.csv
  features: [bill_length_mm, bill_depth_mm, flipper_length_mm]
  missing: drop
  eval_fraction: 0.2
train: {objective: model.py:ExpectationMaximisation, batch_size: 512, epochs: 30, shards: 2, log_every: 5}
eval: {every: 5}
cluster: {workers: 2}
