"""Datasets and DataModules: file readers, splits and data loaders."""
