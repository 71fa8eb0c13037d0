"""Measurements of time and memory, and the random models that sweeps run on."""
