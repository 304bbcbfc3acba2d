model: script.py:build
hparams: {frozen: false, lr: 1e-3}
init_from: runs/frozen
data:
  train: images
  image: {size: 16, channels: 1}
  label: label
  eval_fraction: 0.2
  stratify: true
train: {batch_size: 32, epochs: 8, shards: 2, callbacks: script.py:callbacks}
cluster: {workers: 2}
