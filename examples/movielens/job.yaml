name: movielens
model: model.py:build
hparams: {users: 672, movies: 164_000, width: 16, l2: 0.15, lr: 1e-2, epochs: 3, batch_size: 512}
data: {train: model.py:train_rows, eval: model.py:test_rows, label: rating}
train: {batch_size: 512, epochs: 3, shards: 2}
cluster: {workers: 2}
ps: {shards: 2}
