# nflkit fit recipes/ppo_cartpole.yaml [--data.env=Acrobot-v1]
# PPO on a gymnasium environment, with Effective Degree on the actor. Needs the [rl] extra.
seed_everything: 0
data:
  class_path: nflkit.EnvironmentData
  init_args: {env: CartPole-v1, num_envs: 32, rollout_steps: 128, batch_size: 512, passes: 8}
model:
  class_path: nflkit.PPO
  init_args: {lr: 1e-3, anneal: true, gamma: 0.99, gae_lambda: 0.95}
trainer:
  max_epochs: 60  # rollouts
  check_val_every_n_epoch: 10
  accelerator: cpu  # a network this small is slower on a GPU
callbacks:
  ed: {class_path: nflkit.EDRegularizer, init_args: {weight: 0.01}}
  monitor: {class_path: nflkit.EDMonitor, init_args: {every_n_epochs: 10}}
