model: script.py:build
data:
  train: penguins.csv
  inputs: {island: island, sex: sex, measures: [bill_length_mm, bill_depth_mm, flipper_length_mm]}
  label: {species: species, mass: body_mass_g}
  missing: {body_mass_g: drop, "*": mean}
  normalize: true
  eval_fraction: 0.2
  stratify: species
train: {epochs: 40, shards: 2, early_stopping: {patience: 5, restore_best: true}}
cluster: {workers: 2}
