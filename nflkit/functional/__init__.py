"""Effective Degree (Zhang et al. 2026), sharpness and mixture weights, independent of Lightning."""
