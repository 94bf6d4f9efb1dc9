"""Measures single ops on a real GPU, for `sweep calibrate`."""
