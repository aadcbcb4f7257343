# nflkit fit recipes/ppo_procgen.yaml [--data.game=dodgeball]
# PPO on 200 levels of a Procgen game, with Effective Degree, scored on unseen levels. Needs [procgen].
seed_everything: 0
data:
  class_path: nflkit.ProcgenData
  init_args:
    game: starpilot
    num_levels: 200
    num_envs: 32
    rollout_steps: 64
    batch_size: 256
    passes: 3
    val_episodes: 32
    test_episodes: 128
model:
  class_path: nflkit.PPO
  init_args: {lr: 5e-4, gamma: 0.999, value_clip: 0.2, entropy_weight: 0.01}
trainer:
  max_epochs: 16  # rollouts
  check_val_every_n_epoch: 4
callbacks:
  ed: {class_path: nflkit.EDRegularizer, init_args: {weight: 0.01, num_paths: 0.0625}}
  monitor: {class_path: nflkit.EDMonitor, init_args: {num_paths: 32, num_nodes: 16, every_n_epochs: 4}}
