"""Runs the parts of sweep's training script in this process. Each test module imports this first."""

import runpy
import unittest
from pathlib import Path

import torch

runpy.run_path(str(Path(__file__).resolve().parents[2] / "hook" / "support.py"))

from sweep_hook.module.build import build_module
from sweep_hook.module.job import Entry, Input, Job
from sweep_hook.module.refusal import Refusal
from sweep_hook.module.summary import Summary
from sweep_hook.module.training import Trainer

BATCH = 2
ARGUMENT_NAMES = {
    "in_channels": ["in_channels", "in_chans"],
    "num_classes": ["num_classes", "n_classes", "out_channels"],
    "image_size": ["image_size", "img_size"],
}


def entry(path, value, **fields):
    return Entry(path.rpartition(".")[2], path, "train.yaml:1", value, **fields)


def override(path, value):
    return entry(path, value, is_override=True, must_be_used=True)


def class_key(section, value):
    return entry(f"{section}.name", value, names_class=True)


def entries(section, values):
    return [value if isinstance(value, Entry) else entry(f"{section}.{name}", value) for name, value in values.items()]


def sample(shape, name=None, dtype=None):
    return Input(name, shape, dtype)


def make_job(target="test:Module", model=None, data=None, **fields):
    defaults = {
        "arguments_are_top_level": False,
        "has_config": True,
        "argument_names": ARGUMENT_NAMES,
        "inputs": [],
        "optimizer": None,
        "optimizer_arguments": [],
        "loss": None,
        "loss_arguments": [],
        "precision": "f32",
        "checkpointing": None,
        "ema": False,
        "validate": False,
        "gradient_buckets": False,
        "seed": 0,
        "weights": None,
    }
    data = dict(zip(data or {}, entries("dataset", data or {}), strict=True))
    return Job(target=target, arguments=entries("model", model or {}), data=data, **{**defaults, **fields})


def build(factory, model=None, data=None, **fields):
    """The module and the summary."""
    summary = Summary()
    return build_module(make_job(f"{factory.__module__}:{factory.__name__}", model, data, **fields), summary), summary


def train(module, data=None, **fields):
    """Takes two steps, and returns the trainer and the summary."""
    summary = Summary()
    trainer = Trainer(module, make_job(data=data, **fields), summary, BATCH, torch.device("cpu"))
    trainer.step()
    trainer.step()
    return trainer, summary


class TestCase(unittest.TestCase):
    def refuses(self, pattern):
        return self.assertRaisesRegex(Refusal, pattern)
