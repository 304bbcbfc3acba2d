name: cartpole
rl:
  algorithm: ppo
  env: CartPole-v1
  steps: 100_000
  stop_at_return: 475
cluster: {simulators: 2}
