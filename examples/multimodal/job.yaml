name: multimodal
model: transformer
hparams: {width: 64, filter_width: 128}
problems:
  - reverse_letters
  - {name: read, train: written/train.csv, eval: written/test.csv, source: image, target: text,
     image: {size: [8, 24], channels: 1, patch: 8}}
  - {name: hear, train: spoken/train, eval: spoken/test, source: audio, target: text,
     audio: {mels: 40, stack: 6}}
  - {name: parity, train: digits/train, eval: digits/test, source: image, target: label,
     image: {size: 8, channels: 1, patch: 8}, tokens: classes}
train: {batch_tokens: 1024, pack: true, steps: 4000, shards: 2, log_every: 200, schedule: {warmup: 200, decay: cosine}}
eval: {every: 1000}
cluster: {workers: 2}
