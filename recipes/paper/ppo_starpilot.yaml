# nflkit fit recipes/paper/ppo_starpilot.yaml [--callbacks.ed=null]
# PPO with Effective Degree on StarPilot, with the settings of Cobbe et al. (2020): 25M steps.
extends: ppo_procgen
data:
  init_args: {game: starpilot, num_envs: 64, rollout_steps: 256, batch_size: 2048, val_episodes: 128, test_episodes: 1024}
trainer:
  max_epochs: 1526  # rollouts of 16,384 steps, on one device
  check_val_every_n_epoch: 25
callbacks:
  ed: {init_args: {num_paths: 0.25}}
  monitor: {init_args: {num_paths: 128, num_nodes: 32, every_n_epochs: 25}}
