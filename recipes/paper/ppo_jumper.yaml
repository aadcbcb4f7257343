# nflkit fit recipes/paper/ppo_jumper.yaml [--callbacks.ed=null]
# PPO with Effective Degree on Jumper, with the settings of Cobbe et al. (2020): 25M steps.
extends: paper/ppo_starpilot
data:
  init_args: {game: jumper}
