"""Reinforcement learning: rollouts, rewards, advantages and the update."""
