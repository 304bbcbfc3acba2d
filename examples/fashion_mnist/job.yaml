name: fashion
model: model.py:build
hparams: {width: 32, lr: 3e-3, epochs: 4}
data:
  train: model.py:train_rows
  eval: model.py:test_rows
  label: label
  transform: model.py:augment
train: {batch_size: 128, epochs: 4, shards: 4, log_every: 100}
checkpoint: {best: accuracy}
cluster: {workers: 2}
