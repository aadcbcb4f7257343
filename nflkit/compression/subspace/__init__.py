"""Training in a random subspace: projectors, the weight parametrization and the coordinates."""
