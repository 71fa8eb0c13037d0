"""The steps of scripts.checks.check_packages, and the programs that use what they install."""
