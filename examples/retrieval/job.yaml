name: retrieval
model: model.py:build
hparams: {users: 672, movies: 9066, width: 32, lr: 1e-2}
data: {train: model.py:train_rows, eval: model.py:test_rows, label: log_share}
train: {batch_size: 512, epochs: 4, shards: 4}
cluster: {workers: 2}
ps: {shards: 2}
