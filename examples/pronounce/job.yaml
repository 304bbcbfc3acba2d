name: pronounce
model: transformer
hparams_set: transformer_tiny
hparams: {filter_width: 512}
problems:
  - {name: g2p, train: words.py:train, eval: words.py:held_out, source: word, target: phones,
     tokens: {source: characters, target: words}}
  - {name: p2g, reverse: g2p}
problem_choice: uniform
train:
  batch_tokens: 2048
  steps: 6000
  shards: 2
  log_every: 200
  schedule: {warmup: 300, decay: cosine}
eval: {every: 1000}
