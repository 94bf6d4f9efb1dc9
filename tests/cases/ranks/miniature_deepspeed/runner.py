"""The functions of DeepSpeed's launcher that sweep calls."""

import argparse
from pathlib import Path

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"
DEEPSPEED_ENVIRONMENT_PATHS = ["."]


def parse_args(args=None):
    parser = argparse.ArgumentParser()
    for name in ("hostfile", "include", "exclude", "autotuning"):
        parser.add_argument(f"--{name}", default="")
    for name in ("num_nodes", "num_gpus"):
        parser.add_argument(f"--{name}", type=int, default=-1)
    parser.set_defaults(force_multi=False, no_python=False, module=False, no_local_rank=False)
    parser.add_argument("user_script")
    parser.add_argument("user_args", nargs=argparse.REMAINDER)
    return parser.parse_args(args)


def fetch_hostfile(path):
    lines = Path(path).read_text().splitlines() if path else []
    return {host: int(slots) for host, slots in (line.split(" slots=") for line in lines)}


def parse_inclusion_exclusion(hosts, inclusion, exclusion):
    return {host: list(range(slots)) for host, slots in hosts.items()}


def main():
    raise SystemExit("the launcher would have connected to its hosts")


if __name__ == "__main__":
    main()
