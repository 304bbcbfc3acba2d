name: hmm
model: model.py:build
hparams: {states: 2}
data: {train: model.py:rows, eval: model.py:rows}  # EM has converged once its own loss stands still
train:
  objective: model.py:BaumWelch
  batch_size: 600  # every row, so that a step is one iteration of EM
  steps: 5000
  shards: 2
  early_stopping: {metric: loss, min_delta: 1e-6, patience: 1}
eval: {every: 10}
cluster: {workers: 2}
