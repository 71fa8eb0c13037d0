"""NumPy ports of models, with planted faults, written without sight of tokscope's code."""
