"""Installs the command with cargo."""

import shutil

from scripts.common import ROOT
from scripts.packages import quick_build
from scripts.packages.place import Place, only


def install(place: Place, *source: object) -> None:
    options = ["--locked", "--profile", quick_build.PROFILE, "--root", place.folder]
    place.run("cargo", "install", *options, *source, env=quick_build.fresh_variables(place))


def cargo_git(place: Place) -> None:
    install(place, "--git", ROOT.as_uri(), "--rev", quick_build.head(place), "tokscope")
    place.judge_command(place.folder / "bin/tokscope")


def crates(place: Place) -> None:
    packed, unpacked = place.folder / "packed", place.folder / "unpacked"
    options = ["--locked", "--workspace", "--allow-dirty", "--no-verify", "--target-dir", packed]
    place.run("cargo", "package", *options, cwd=ROOT)
    unpacked.mkdir()
    for crate in packed.glob("package/*.crate"):
        place.run("tar", "-xzf", crate, "-C", unpacked)
    main = only(unpacked, "tokscope-[0-9]*")
    version = main.name.removeprefix("tokscope")
    patches = [
        f"--config=patch.crates-io.{folder.name.removesuffix(version)}.path='{folder}'"
        for folder in unpacked.iterdir()
        if folder != main
    ]
    # The package's lock file expects its siblings in a registry. This changes only their entries.
    place.run("cargo", "metadata", "--format-version=1", *patches, cwd=main)
    install(place, "--path", main, *patches)
    shutil.rmtree(unpacked)
    place.judge_command(place.folder / "bin/tokscope")
