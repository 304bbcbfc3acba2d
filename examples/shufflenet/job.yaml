name: shufflenet
model: shufflenet
hparams_set: shufflenet_v2_x0_5
hparams: {small_images: true, lr: 5e-3}
data: {train: train_lmdb, eval: test_lmdb, image: {size: 28, channels: 1}, label: label}
train: {batch_size: 128, epochs: 1, shards: 2, schedule: {warmup: 40, decay: cosine}}
cluster: {workers: 2}
