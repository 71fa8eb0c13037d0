"""Dumps for other engines. Each file stands alone."""
