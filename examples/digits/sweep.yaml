name: digits-sweep
model: mlp
data: {train: digits.csv, eval_fraction: 0.2, label: label}
train: {batch_size: 128, epochs: 10, shards: 1}
sweep:
  metric: loss
  trials: 12
  parallel: 2
  space:
    hparams.lr: {log_uniform: [3e-4, 3e-2]}
    hparams.dropout: {uniform: [0, 0.5]}
    hparams.hidden: {choice: [[128], [512], [128, 128], [512, 512]]}
