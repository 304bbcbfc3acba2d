name: speech
model: model.py:build
hparams: {mels: 40, width: 128, lr: 3e-3}
data:
  train: train
  eval: test
  audio: {sample_rate: 16000, mels: 40}
  transform: model.py:spell
  label: letters
train: {batch_size: 16, epochs: 12, shards: 2, clip_norm: 5, schedule: {warmup: 100, decay: cosine}}
cluster: {workers: 2}
