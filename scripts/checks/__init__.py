"""Checks against transformers, llama.cpp, real models and fuzzed input."""
