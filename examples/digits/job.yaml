name: digits
model: model.py:build
hparams: {width: 128, lr: 3e-3}
data:
  train: digits.csv
  eval_fraction: 0.2
  label: label
train: {batch_size: 128, epochs: 20, shards: 4}
checkpoint: {best: accuracy}
cluster: {workers: 2}
