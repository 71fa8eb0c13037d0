"""Bundles on the board's side: damage, refusals, and boards with few tools.

harness/tests/cli/bundle.rs has the command's own tests.
"""

import io
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile

import pytest

from scripts.common import FIXTURES, build, run
from scripts.installing import Home, board_tools, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bundles are for Linux")
HEADER_BYTES = 4096
MODEL = FIXTURES / "llama-mixed.gguf"


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Bundles a model with a tiny program as the binary, so that hashing takes no time."""
    folder = tmp_path_factory.mktemp("bundles")
    version = run(build(), "--version").split()[1]
    (folder / "tiny.c").write_text(
        f'#include <stdio.h>\nconst char *mark = "tokscope build={version} none\\n";\n'
        'int main(void) { puts("tokscope tiny"); }\n'
    )
    run("cc", folder / "tiny.c", "-o", folder / "tiny")

    def pack(model, name, trace="llama-mixed"):
        options = ["--arch", platform.machine(), "--binary", folder / "tiny", "--no-wheel"]
        options += ["--reference", FIXTURES / f"traces/{trace}.safetensors"]
        run(build(), "bundle", model, *options, "-o", folder / name, TOKSCOPE_CACHE=str(folder))
        return folder / name

    return pack


@pytest.fixture(scope="module")
def bundle(pack):
    return pack(MODEL, "a bundle.run")


@pytest.fixture(params=["coreutils", "busybox"])
def board(request, tmp_path):
    if request.param == "busybox" and not shutil.which("busybox"):
        pytest.skip("needs busybox")
    tools = board_tools(tmp_path / "tools", busybox=request.param == "busybox")
    return Home(tmp_path / "home", {"PATH": tools})


def damaged_copies(whole):
    """Every byte of the header's code, and both ends of every other region."""
    code_bytes = whole.index(b"A tokscope bundle")
    places = {code_bytes, whole.index(b"architecture"), HEADER_BYTES - 1, len(whole) - 65}
    places |= {len(whole) - 64, len(whole) - 1, whole.index(b"check_bundle() {")}
    with tarfile.open(fileobj=io.BytesIO(whole[HEADER_BYTES:])) as archive:
        for member in archive:
            start = HEADER_BYTES + member.offset_data
            end = start + member.size
            places |= {HEADER_BYTES + member.offset, start - 1, start, end - 1, end}
    # Those that change most what a shell does with the rest.
    special = b"\"'`#\n\\ &|;({$\0"
    changes = [(place, whole[place] ^ 1) for place in [*range(0, code_bytes, 5), *places]]
    changes += [(place, special[place % len(special)]) for place in range(code_bytes)]
    for place, byte in changes:
        if byte != whole[place]:
            yield f"{byte} at {place}", whole[:place] + bytes([byte]) + whole[place + 1 :]
    for length in [code_bytes // 2, HEADER_BYTES, len(whole) // 2, len(whole) - 64, len(whole) - 1]:
        yield f"cut to {length}", whole[:length]
    for tail in [b"\0", b"\n", whole[-64:]]:
        yield f"followed by {tail}", whole + tail


def test_no_damaged_bundle_installs_anything(board, bundle, tmp_path):
    copy, whole = tmp_path / "copy.run", bundle.read_bytes()
    install = ["sh", copy, "--prefix", tmp_path / "prefix"]
    for change, damaged in damaged_copies(whole):
        copy.write_bytes(damaged)
        done = board.attempt(*install)
        assert done.returncode != 0 or "is damaged" in done.stderr, change
        assert not (tmp_path / "prefix").exists() and not board.prefix.exists(), change
    copy.write_bytes(whole)
    board.run(*install)
    assert board.run(tmp_path / "prefix/bin/tokscope") == "tokscope tiny\n"


def test_the_installer_finds_damage_that_disables_the_headers_check(board, bundle, tmp_path):
    always = bundle.read_bytes().replace(b'if [ "$found"', b'if : "$found"', 1)
    (tmp_path / "copy.run").write_bytes(always)
    board.refuses("is damaged", "sh", tmp_path / "copy.run")


def test_another_cpu_and_a_full_disk_are_refused(bundle, tmp_path):
    board = Home(tmp_path / "home", {"PATH": board_tools(tmp_path / "tools")})
    write_script(tmp_path / "tools/df", "echo Heading; echo /dev/root 9000 7900 1100 88% /")
    board.refuses("has 1 MiB free", "sh", bundle)
    write_script(
        tmp_path / "tools/uname", 'if [ "$1" = -s ]; then echo Linux; else echo armv7l; fi'
    )
    board.refuses("this is Linux on armv7l", "sh", bundle)


def test_models_add_up_are_repaired_and_stay_until_a_purge(board, pack, bundle, tmp_path):
    odd = shutil.copytree(FIXTURES / "llama-odd", tmp_path / "it's $(touch x) `y` \\n")
    printed = board.run("sh", pack(odd, "odd.run", "llama-odd"))
    [line] = [line for line in printed.splitlines() if "verify" in line]
    assert shlex.split(line)[-1] == odd.name
    board.run("sh", bundle)
    installed = board.contents()
    [model] = board.prefix.glob("share/tokscope/models/*/files/model.gguf")
    assert model.read_bytes() == MODEL.read_bytes()
    assert len(list(board.prefix.glob("share/tokscope/models/*/files/*.safetensors"))) == 2

    model.write_bytes(b"damaged")
    board.run("sh", bundle)
    assert board.contents() == installed
    installer = board.prefix / "share/tokscope/install.sh"
    board.run(installer, "uninstall")
    assert model.exists() and not (board.prefix / "bin").exists()
    board.run(installer, "uninstall", "--purge")
    assert board.contents() == {}


def test_tar_lists_it_as_the_manual_says(bundle):
    command = 'tail -c +4097 "$0" | tar -tf -'
    listed = subprocess.check_output(["sh", "-c", command, bundle], text=True).splitlines()
    assert listed[0] == "share/tokscope/install.sh" and listed[-1] == "SHA256SUMS"
