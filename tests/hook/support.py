"""Makes the hook importable as it is in a trial. Each test module imports this first. No test needs PyTorch."""

import json
import os
import sys
from pathlib import Path

# sweep embeds all of hook/, so no compiled files may be left there.
sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "hook"))

STEPS = 3
USER_FOLDER = "/home/user/project"
SWEEP_FOLDER = "/nonexistent/sweep"

os.environ["SWEEP_HOOK"] = json.dumps(
    {
        "steps": STEPS,
        "rehearsal": None,
        "changes": None,
        "keeps_gradients": False,
        "skips_evaluations": False,
        "batch": None,
        "on_gpu": False,
        "cap_bytes": None,
        "host_cap_bytes": None,
        "emulation": None,
        "free_bytes_by_gpu": {},
        "inspection": None,
        "user_folder": USER_FOLDER,
        "trial_folder": f"{SWEEP_FOLDER}/trial",
        "sweep_folder": SWEEP_FOLDER,
        "guard": {"kept": [SWEEP_FOLDER], "overlay": False},
        "in_template": False,
        "forking": None,
    }
)
