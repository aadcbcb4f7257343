"""Labeled images: readers, decoding, augmentation and DataModules."""
