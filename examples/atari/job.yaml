name: pong
rl:
  algorithm: dqn
  mode: async  # Ape-X
  env: ALE/Pong-v5
  env_kwargs: {frameskip: 1}  # the wrapper skips frames, and keeps the brighter of the last two
  wrappers: [AtariPreprocessing]
  history: 4
  clip_rewards: true
  normalize_rewards: false
  envs: 16
  steps: 2_000_000
hparams:
  hidden: []  # the built-in convolutions end in a dense layer of their own
  lr: 1e-4
  n_step: 3
  updates_per_step: 0.125
  target_every: 1000
  warm_up: 20_000
  replay_size: 200_000
train: {batch_size: 32}
eval: {episodes: 5}
cluster: {simulators: 2}
