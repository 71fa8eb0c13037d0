"""Builds from source without optimisation, sharing the dependencies between installations."""

from scripts.common import ROOT
from scripts.packages.place import TARGET, Place

PROFILE = "quick"
FOLDER = TARGET / "packages"
VARIABLES = {
    "CARGO_TARGET_DIR": str(FOLDER),
    # The dev profile optimises the engine, which takes minutes.
    "CARGO_PROFILE_QUICK_INHERITS": "release",
    "CARGO_PROFILE_QUICK_OPT_LEVEL": "0",
    "CARGO_PROFILE_QUICK_CODEGEN_UNITS": "16",
    # Only some installers read .cargo/config.toml, and other flags would rebuild everything.
    "RUSTFLAGS": "",
    "MATURIN_PEP517_ARGS": f"--profile {PROFILE}",
}


def fresh_variables(place: Place) -> dict[str, str]:
    """Cargo goes by dates, so it could take another copy's crates for those of an old archive."""
    place.run("cargo", "clean", "--workspace", "--profile", PROFILE, cwd=ROOT, env=VARIABLES)
    return VARIABLES


def head(place: Place) -> str:
    return place.run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
