name: detect
model: model.py:build
data:
  train: annotations/instances_train.json
  eval: annotations/instances_val.json
  image: {size: 32, channels: 1}
  transform: model.py:to_grid
  label: [kind, box]
  weight: [every_cell, has_object]
train: {batch_size: 64, epochs: 8, shards: 2, schedule: cosine}
cluster: {workers: 2}
