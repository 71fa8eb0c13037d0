"""Run each script from the repository's root, as in `python -m scripts.checks.check_families`."""

import sys
from pathlib import Path

# The modules in reference/ import each other by bare names, since the binary carries them flat.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "reference"))
