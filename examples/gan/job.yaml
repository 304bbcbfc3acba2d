model: script.py:build
data: {train: script.py:images}
train: {batch_size: 64, epochs: 50, shards: 2, log_every: 200}
checkpoint: {every: 200}
tensorboard: {images: 8, every: 200}
cluster: {workers: 2}
