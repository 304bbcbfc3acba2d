name: experts
model: transformer_moe
hparams: {width: 64, filter_width: 128, experts: 8, top_k: 2}
problems: [reverse_letters, sort_letters]
ps: {shards: 2}
train: {batch_tokens: 1024, steps: 1500, shards: 2, log_every: 100}
eval: {every: 500}
cluster: {workers: 2}
