"""Reinforcement learning: what runs in simulators, in replay shards and in learners."""
