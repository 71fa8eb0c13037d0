"""Models the cycles of the ARM kernels with llvm-mca. No board is involved.

qemu lists every instruction that one run of a kernel case executes, whatever function it is in,
and llvm-mca schedules a sample of them on a model of each core.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from scripts.common import ROOT, markdown_table, publish, run

BINARY = ROOT / "target/aarch64-unknown-linux-gnu/release/tokscope"
CORES = [
    ("neon", "cortex-a53"),
    ("neon", "cortex-a72"),
    ("dotprod", "neoverse-n1"),
    ("i8mm", "cortex-a710"),
]
# The C library chooses its routines by the emulated CPU, so that has no more than the set needs.
EMULATED = {"neon": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "max,sve=off"}
PHASES = "decode,prefill"
TYPES = "F32,F16,BF16,Q4_0,Q4_1,Q5_0,Q5_1,Q8_0,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,IQ4_NL,IQ4_XS"
CACHES = "f16,q8_0,tq4"
# The cases' sizes, from engine/src/measure/: blocks of 32 weights times tokens, and query heads
# times the cached tokens that they see.
BLOCKS = {"decode": 128 * 768 // 32, "prefill": 128 * 768 // 32 * 64}
SCORES = {"decode": 6 * 512, "prefill": 6 * sum(range(512 - 15, 512 + 1))}
# The gate's protocol runs a case inside the function of this name.
SAMPLED_FUNCTION = b"sampled_runs"
# A sample is made of stretches of this many instructions, far more than a core has in flight.
STRETCH = 1000
STRETCHES = 48
# The share of a sample that may be in other code than the whole run would have it.
MISMATCH = 0.03


class Instruction(NamedTuple):
    address: int
    word: int


def emulate(binary: Path, kernels: str, case: str) -> bytes:
    """qemu's log of preparing a case and then running it once."""
    requests = [
        {"protocol": 1, "threads": 1, "exact": False},
        {"prepare": {"set": kernels, "case": case, "output": False}},
        {"time": {"warm": 0, "times": 1, "position": 0}},
    ]
    with tempfile.NamedTemporaryFile() as log:
        qemu = ["qemu-aarch64", "-cpu", EMULATED[kernels], "-d", "in_asm,exec,nochain"]
        done = subprocess.run(
            [*qemu, "-D", log.name, str(binary), "sampling-protocol"],
            input="".join(f"{json.dumps(request)}\n" for request in requests),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{case} failed on {kernels}:\n{done.stderr[-2000:]}")
        return log.read()


def executed(log: bytes) -> list[Instruction]:
    """qemu logs a block's instructions once, and its address whenever it runs."""
    blocks = {}
    for listing in re.findall(rb"\nIN:.*\n((?:0x.*\n)+)", log):
        lines = re.findall(rb"^0x(\w+): +(\w{8})", listing, re.MULTILINE)
        block = [Instruction(int(address, 16), int(word, 16)) for address, word in lines]
        blocks[block[0].address] = block
    if not blocks or SAMPLED_FUNCTION not in log:
        raise SystemExit("this needs a binary with its symbols, and a qemu that can disassemble")
    sampled = log[log.index(SAMPLED_FUNCTION) : log.rindex(SAMPLED_FUNCTION)]
    starts = re.findall(rb"\nTrace .*?/(\w+)/", sampled)
    return [instruction for start in starts for instruction in blocks[int(start, 16)]]


def representative(whole: list[Instruction]) -> list[Instruction]:
    """Stretches from all over a run, which pass through each piece of code as much as it does."""

    def shares(instructions: list[Instruction]) -> Counter[int]:
        return Counter(instruction.address // 256 for instruction in instructions)

    expected, choose, stretches = shares(whole), random.Random(0), STRETCHES
    while stretches * STRETCH < len(whole):
        part = len(whole) // stretches
        for _ in range(20):
            starts = [n * part + choose.randint(0, part - STRETCH) for n in range(stretches)]
            sample = [it for start in starts for it in whole[start : start + STRETCH]]
            found = shares(sample).items()
            excess = (count / len(sample) - expected[at] / len(whole) for at, count in found)
            if sum(share for share in excess if share > 0) <= MISMATCH:
                return sample
        stretches *= 2
    return whole


def on_text(tool: str, text: str, *options: str) -> str:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        return run(tool, *options, file.name)


def assembly(instructions: list[Instruction], llvm: str) -> str:
    words = sorted({instruction.word for instruction in instructions})
    encoded = "\n".join(" ".join(map(hex, word.to_bytes(4, "little"))) for word in words)
    options = ["--disassemble", "-triple=aarch64", "-mattr=+v8.6a,+fullfp16"]
    lines = re.findall(r"^\t([a-z].*)", on_text(f"llvm-mc{llvm}", encoded, *options), re.MULTILINE)
    # llvm-mca charges a call 100 cycles for the function, whose instructions are here already.
    jumps = [re.sub(r"^bl(r?)\t", r"b\1\t", line) for line in lines]
    text = dict(zip(words, jumps, strict=True))
    return "".join(f"{text[instruction.word]}\n" for instruction in instructions)


def cycles(source: str, core: str, llvm: str) -> int:
    views = ["-instruction-info=0", "-resource-pressure=0", "-iterations=1"]
    # Some models lack the atomic instructions, of which a run has a handful.
    target = ["-mtriple=aarch64", f"-mcpu={core}", "-skip-unsupported-instructions=lack-sched"]
    log = on_text(f"llvm-mca{llvm}", source, *target, *views)
    return int(re.findall(r"Total Cycles:\s+(\d+)", log)[0])


def model(binary: Path, case: str, units: int, llvm: str) -> list[str]:
    """The cycles of each core for one of the case's units of work."""
    cells = {}
    for kernels in EMULATED:
        whole = executed(emulate(binary, kernels, case))
        sample = representative(whole)
        source = assembly(sample, llvm)
        for core in (core for name, core in CORES if name == kernels):
            cells[core] = cycles(source, core, llvm) * len(whole) / len(sample) / units
    return [f"{cells[core]:.1f}" for _, core in CORES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY, help="from `cargo build-pi`")
    parser.add_argument("--llvm", default="-19", help="what follows the names of LLVM's tools")
    parser.add_argument("-p", "--phases", default=PHASES)
    parser.add_argument("-q", "--types", default=TYPES, help="of weights; may be empty")
    parser.add_argument("-k", "--caches", default=CACHES, help="KV cache types; may be empty")
    parser.add_argument("-o", "--output", type=Path, help="also write the tables here")
    arguments = parser.parse_args()

    def table(column: str, names: str, case: str, units: dict[str, int]) -> str:
        rows = [
            [phase, name]
            + model(arguments.binary, case.format(name, phase), units[phase], arguments.llvm)
            for phase in arguments.phases.split(",")
            for name in filter(None, names.split(","))
        ]
        return markdown_table(["phase", column, *(f"`{it}`, {core}" for it, core in CORES)], rows)

    version = re.findall(r"version (\S+)", run(f"llvm-mca{arguments.llvm}", "--version"))[0]
    parts = [
        "# Modelled cycles on ARM\n",
        "**Modelled, not measured.** `python -m scripts.measure.model_cycles`, "
        f"with llvm-mca {version}: cycles of one core for everything that a kernel case executes, "
        "loops and calls included. A long run is modelled on a sample from all over it, whose mix "
        f"of code is within {MISMATCH:.0%} of the run's. The model takes every load to hit the "
        "level-1 cache and every branch to be predicted, so it leaves out the wait for memory, "
        "which matters most in decode. Its Cortex-A53 is coarse: a vector instruction has a "
        "latency of 6 cycles (a float multiply-add 10), and a 128-bit load takes one cycle to "
        "issue. The Neoverse N1 stands in for the Pi 5's Cortex-A76.\n",
        "## Matmuls\n",
        "Cycles for 32 weights and one token. The matrix has 128 rows of 768 weights, and prefill "
        "takes 64 tokens. The call's fixed cost, about a thousand instructions, is included; "
        "quantizing the activations is not.\n",
        table("type", arguments.types, "{0}/{1}/hot", BLOCKS),
        "## Attention\n",
        "Cycles for one query head and one cached token: its score, its share of the softmax and "
        "its weighted value. Heads are 64 wide, three share a KV head, the cache holds 512 tokens, "
        "and prefill takes the last 16.\n",
        table("KV cache", arguments.caches, "attention/{1}/{0}", SCORES),
    ]
    publish(arguments.output, "\n".join(parts))


if __name__ == "__main__":
    main()
