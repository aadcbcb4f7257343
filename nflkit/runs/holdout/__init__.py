"""Runs whose certificate comes from held-out data: `nflkit certify` and its verification."""
