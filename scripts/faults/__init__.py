"""What `tokscope verify` makes of planted faults, and of healthy runs."""
