"""Models the cycles of the NEON int8 kernels with llvm-mca. No board is involved.

qemu lists the instructions that a kernel really executes, loop overhead included, and llvm-mca
schedules a stretch of them on a model of each core.
"""

import argparse
import json
import re
import subprocess
import tempfile
from itertools import islice
from pathlib import Path

from scripts.common import ROOT, markdown_table, publish, run

BINARY = ROOT / "target/aarch64-unknown-linux-gnu/release/tokscope"
CORES = [
    ("neon", "cortex-a53"),
    ("neon", "cortex-a72"),
    ("dotprod", "neoverse-n1"),
    ("i8mm", "cortex-a710"),
]
TYPES = "Q4_0,Q4_1,Q5_0,Q5_1,Q8_0,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,IQ4_NL,IQ4_XS"
# Blocks of 32 weights in a kernel case's matrix, and its tokens.
BLOCKS = 128 * 768 // 32
TOKENS = {"decode": 1, "prefill": 64}
STRETCH = 40_000


def kernel_code(binary: Path, llvm: str) -> tuple[str, dict[int, str]]:
    """The kernels' address ranges, as qemu takes them, and their instructions."""
    pattern = r"^(\w+) (\w+) \w (\S*neon\d+matmul_(?:plain|dotprod|i8mm)\S*)$"
    symbols = re.findall(pattern, run(f"llvm-nm{llvm}", "-S", binary), re.MULTILINE)
    if not symbols:
        raise SystemExit(f"{binary} has no symbols for the kernels")
    names = ",".join(name for _, _, name in symbols)
    options = ["--no-show-raw-insn", "--mattr=+dotprod,+i8mm", f"--disassemble-symbols={names}"]
    listing = run(f"llvm-objdump{llvm}", *options, binary)
    code = {
        # A branch's target means nothing to llvm-mca.
        int(address, 16): re.sub(r"0x\w+ <.*", "top", text)
        for address, text in re.findall(r"^\s+(\w+):\s+(\S.*)$", listing, re.MULTILINE)
    }
    return ",".join(f"0x{start}+0x{size}" for start, size, _ in symbols), code


def executed(binary: Path, ranges: str, kernels: str, case: str) -> tuple[int, list[int]]:
    """How many instructions a case takes, and the addresses of the first ones."""
    request = {"kernel": {"set": kernels, "case": case}}
    order = json.dumps({"protocol": 5, "alone": False, "request": request})
    single = "-one-insn-per-tb" if "one-insn" in run("qemu-aarch64", "-h") else "-singlestep"
    command = ["qemu-aarch64", "-cpu", "max", single, "-d", "exec,nochain", "-dfilter", ranges]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, binary, "worker"], stdin=pipe, stdout=pipe, stderr=pipe
    ) as qemu:
        assert qemu.stdin and qemu.stderr
        qemu.stdin.write(f"{order}\n".encode())
        qemu.stdin.flush()
        first = [int(line.split(b"/")[1], 16) for line in islice(qemu.stderr, STRETCH)]
        return len(first) + sum(1 for _ in qemu.stderr), first


def cycles_per_instruction(instructions: list[str], core: str, llvm: str) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".s") as source:
        source.write("top:\n" + "\n".join(instructions) + "\n")
        source.flush()
        views = ["-instruction-info=0", "-resource-pressure=0", "-iterations=1"]
        log = run(f"llvm-mca{llvm}", "-mtriple=aarch64", f"-mcpu={core}", *views, source.name)
    return int(re.findall(r"Total Cycles:\s+(\d+)", log)[0]) / len(instructions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY, help="from `cargo build-pi`")
    parser.add_argument("--llvm", default="-19", help="what follows the names of LLVM's tools")
    parser.add_argument("-p", "--phases", default=",".join(TOKENS))
    parser.add_argument("-q", "--types", default=TYPES)
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments, rows = parser.parse_args(), []
    ranges, code = kernel_code(arguments.binary, arguments.llvm)
    for phase in arguments.phases.split(","):
        for dtype in arguments.types.split(","):
            case, row = f"{dtype}/{phase}/hot", [phase, dtype]
            runs = {name: executed(arguments.binary, ranges, name, case) for name in dict(CORES)}
            for kernels, core in CORES:
                count, first = runs[kernels]
                rate = cycles_per_instruction([code[at] for at in first], core, arguments.llvm)
                row.append(f"{rate * count / BLOCKS / TOKENS[phase]:.1f}")
            rows.append(row)
    version = re.findall(r"version (\S+)", run(f"llvm-mca{arguments.llvm}", "--version"))[0]
    method = (
        "**Modelled, not measured.** `python -m scripts.measure.model_cycles`, "
        f"with llvm-mca {version}: "
        "cycles of one core for 32 weights and one token, loop overhead included. The model takes "
        "every load to hit the level-1 cache and every branch to be predicted, so a real board is "
        "slower, above all in decode. The Neoverse N1 stands in for the Pi 5's Cortex-A76."
    )
    table = markdown_table(["phase", "type", *(f"`{name}`, {core}" for name, core in CORES)], rows)
    publish(arguments.output, f"# Modelled cycles on ARM\n\n{method}\n\n{table}")


if __name__ == "__main__":
    main()
