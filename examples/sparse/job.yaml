name: sparse
model: wide_and_deep
hparams_set: wide
data: {train: train.libsvm, eval: test.libsvm, label: label}
ps: {shards: 2, optimizer: {name: adagrad, learning_rate: 0.3, initial_accumulator_value: 1e-6}}
train: {batch_size: 512, epochs: 3, shards: 2}
cluster: {workers: 2}
