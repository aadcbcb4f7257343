"""LightningModules, which do not depend on nflkit's callbacks."""
