name: autoencoder
model: model.py:build
hparams: {widths: [400, 200, 100, 30]}
data: {train: model.py:train_rows, eval: model.py:test_rows, features: pixels, label: pixels}
train: {optimizer: kfac, batch_size: 512, epochs: 8, shards: 2}
cluster: {workers: 2}
