"""Reinforcement learning: PPO (Schulman et al. 2017), environments, and the stable-baselines3 adapter."""
