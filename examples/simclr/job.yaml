name: simclr
model: model.py:build
hparams: {width: 32, temperature: 0.1, lr: 2e-3}
data: {train: model.py:train_rows, features: image}
train: {batch_size: 256, epochs: 8, shards: 8}
cluster: {workers: 2}
