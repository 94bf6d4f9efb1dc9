"""How much of this machine the estimate of a large model takes, with its rehearsal and its checkpoint. It needs no GPU.

Run it with a Python that has transformers, Accelerate and diffusers. Memory is that of sweep and all its processes
together, with each shared page counted once, or the peak of the largest process if that is more.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import table
from settings import MIB

ROOT = Path(__file__).resolve().parent.parent
CASES = ROOT / "tests/cases/large"
HEADER = ["run", "status", "GPU MiB", "activities", "host MiB"]
GUARD = "4GiB"  # A run that would fill this machine is stopped here.


def with_fsdp2(size: str, gpus: int, is_loading_efficient: bool, *options: str) -> list[str]:
    settings = {
        "num_processes": gpus,
        "mixed_precision": "bf16",
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": "true",
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        "fsdp_cpu_ram_efficient_loading": str(is_loading_efficient).lower(),
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return ["-m", "accelerate.commands.launch", "--use_fsdp", *flags, str(CASES / "llama.py"), size, *options]


RUNS = {
    "Llama 8B, FSDP2 on 8 GPUs": with_fsdp2("8b", 8, True),
    "Llama 8B in f32, without cpu_ram_efficient_loading": with_fsdp2("8b", 8, False, "--dtype=float32"),
    "Llama 70B, FSDP2 on 64 GPUs": with_fsdp2("70b", 64, True),
    "SDXL's UNet, random weights": [str(CASES / "unet.py")],
}


def kib_in(path: str, field: str) -> int:
    with contextlib.suppress(OSError), open(path) as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith(field))
    return 0


def host_bytes(root: psutil.Process) -> int:
    pids = [process.pid for process in (root, *root.children(recursive=True))]
    together = sum(kib_in(f"/proc/{pid}/smaps_rollup", "Pss:") for pid in pids)
    return 1024 * max(together, *(kib_in(f"/proc/{pid}/status", "VmHWM:") for pid in pids))


def line_of(sweep: Path, name: str) -> list[object]:
    flags = ["--estimate", "--gpu", "h100-80gb", "--batch-sizes", "1", "--host-memory", GUARD, "--output", "out.json"]
    command = [str(sweep.resolve()), "exec", *flags, "--", sys.executable, *RUNS[name], "--batch-size", "{batch}"]
    with tempfile.TemporaryDirectory() as folder:
        running, peak_bytes = subprocess.Popen(command, cwd=folder, stdout=sys.stderr), 0
        while running.poll() is None:
            peak_bytes = max(peak_bytes, host_bytes(psutil.Process(running.pid)))
            time.sleep(0.2)
        trial = json.loads(Path(folder, "out.json").read_text())["trials"][0]
    activities = ", ".join(activity["name"] for activity in trial["activities"])
    return [name, trial["status"], (trial["allocated_bytes"] or 0) // MIB, activities, peak_bytes // MIB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=ROOT / "target/release/sweep")
    parser.add_argument("--only", default="", help="run only those whose name has this text")
    options = parser.parse_args()
    print(table.markdown(HEADER, [line_of(options.sweep, name) for name in RUNS if options.only in name]))


if __name__ == "__main__":
    main()
