# nflkit fit recipes/paper/ppo_dodgeball.yaml [--callbacks.ed=null]
# PPO with Effective Degree on Dodgeball, with the settings of Cobbe et al. (2020): 25M steps.
extends: paper/ppo_starpilot
data:
  init_args: {game: dodgeball}
