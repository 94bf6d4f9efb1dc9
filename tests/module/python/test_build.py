from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from support import TestCase, build, class_key, entry, override
from sweep_hook.module import names

DATA = {"in_channels": 1, "num_classes": 5, "image_size": [32, 32]}


class Recorder(nn.Module):
    def __init__(self, **arguments):
        super().__init__()
        self.arguments = arguments


def plain(depth, encoder_channels=(), dropout=0.0, block=None):
    return Recorder(depth=depth, block=block)


def with_data(in_chans=3, n_classes=1000, out_channels=64, img_size=224):
    return Recorder(in_chans=in_chans, n_classes=n_classes, out_channels=out_channels, img_size=img_size)


def with_kwargs(pretrained=False, **more):
    return Recorder(**more)


def with_section(net_cfg):
    return Recorder(cfg=net_cfg)


@dataclass
class Settings:
    num_classes: int
    depth: int = 1


def with_dataclass(config: Settings | None = None):
    return Recorder(config=config)


def with_checkpoint_argument(use_checkpoint=False):
    return Recorder(use_checkpoint=use_checkpoint)


class Backbone(nn.Module):
    is_checkpointing = False

    def set_grad_checkpointing(self, enable=True):
        self.is_checkpointing = enable


def around_backbone():
    return nn.Sequential(Backbone())


class ArgumentsTest(TestCase):
    def test_keys_that_the_signature_lacks_are_left_out(self):
        disabled = entry("model.#block", 1, is_disabled=True)
        module, summary = build(plain, {"Depth": 2, "decoder_channels": [8], "dropout2": 0.1, "#block": disabled})
        self.assertEqual(module.arguments, {"depth": 2, "block": None})
        self.assertEqual((summary.passed, summary.left_out), (["depth"], ["decoder_channels", "dropout2", "#block"]))

    def test_a_key_near_an_argument_is_refused_even_with_kwargs(self):
        for factory, key, intended in [
            (plain, "dpeth", "depth"),
            (plain, "encodr_chanels", "encoder_channels"),
            (with_kwargs, "pretrianed", "pretrained"),
        ]:
            with self.subTest(key), self.refuses(f"model.{key} is not an argument .* did you mean {intended}"):
                build(factory, {key: 1})

    def test_a_typo_of_an_argument_is_what_a_typo_of_sweeps_own_keys_is(self):
        cases = Path(__file__).resolve().parents[2] / "cases" / "typos.json"
        for name, known, is_typo in json.loads(cases.read_text()):
            self.assertEqual(names.intended(name, [known]) is not None, is_typo, name)

    def test_an_override_that_nothing_takes_and_a_missing_argument_are_refused(self):
        with self.refuses("model.heads is not an argument of .*, which takes depth"):
            build(plain, {"depth": 1, "heads": override("model.heads", 4)})
        with self.refuses("needs depth.*--set model.depth=VALUE"):
            build(plain)

    def test_a_varied_image_size_of_a_flat_config_need_not_be_an_argument(self):
        size = override("crop_size", 96)
        keys = {"depth": 2, "crop_size": size}
        _, summary = build(plain, keys, {"image_size": size}, arguments_are_top_level=True)
        self.assertEqual((summary.passed, summary.left_out), (["depth"], ["crop_size"]))

    def test_a_key_without_a_value_matters_only_if_it_is_passed(self):
        self.assertEqual(build(plain, {"depth": 1, "x": entry("model.x", None, problem="is ???")})[1].left_out, ["x"])
        with self.refuses("model.depth is unset"):
            build(plain, {"depth": entry("model.depth", None, problem="is unset")})

    def test_kwargs_get_neither_the_name_nor_the_runs_settings_nor_a_flat_configs_other_keys(self):
        keys = {
            "name": class_key("model", "net"),
            "lr": entry("model.lr", 0.1, is_for_training=True),
            "labels": {"0": "cat"},
        }
        self.assertEqual(build(with_kwargs, keys)[0].arguments, {"labels": {0: "cat"}})
        self.assertEqual(build(with_kwargs, keys, arguments_are_top_level=True)[0].arguments, {})

    def test_nested_objects_are_made(self):
        linear = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 2, "out_features": 3}}
        block = {"_target_": "torch.nn.Sequential", "_args_": [linear, {"_target_": "torch.nn.GELU"}]}
        optimizer = {"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.5}
        arguments = build(plain, {"depth": optimizer, "block": block})[0].arguments
        self.assertEqual([type(layer) for layer in arguments["block"]], [nn.Linear, nn.GELU])
        self.assertIsInstance(arguments["depth"], functools.partial)
        with self.refuses("torch.nn has no Gelu; did you mean GELU"):
            build(plain, {"depth": {"_target_": "torch.nn.Gelu"}})


class DataTest(TestCase):
    def test_the_data_is_passed_under_the_signatures_names_and_in_its_form(self):
        module, summary = build(with_data, data=DATA)
        self.assertEqual(module.arguments, {"in_chans": 1, "n_classes": 5, "out_channels": 64, "img_size": 32})
        self.assertEqual(summary.passed, ["in_chans=1", "n_classes=5", "img_size=32"])

    def test_the_models_own_key_gives_way_only_to_the_command_line(self):
        own = {"img_size": [64, 64]}
        self.assertEqual(build(with_data, own, DATA)[0].arguments["img_size"], [64, 64])
        changed = {"image_size": override("dataset.image_size", 96)}
        self.assertEqual(build(with_data, own, changed)[0].arguments["img_size"], (96, 96))


class WholeSectionTest(TestCase):
    def test_a_cfg_has_keys_and_attributes_and_knows_the_data(self):
        section = {"name": "net", "head": {"width": 8}}
        cfg = build(with_section, section, DATA)[0].arguments["cfg"]
        self.assertEqual(cfg, section)
        self.assertEqual((cfg.head.width, cfg["name"], cfg.n_classes, getattr(cfg, "x", 0)), (8, "net", 5, 0))

    def test_a_dataclass_is_filled_as_a_constructor_is(self):
        module, summary = build(with_dataclass, {"name": "net", "depth": 3}, DATA)
        self.assertEqual((module.arguments["config"], summary.left_out), (Settings(5, 3), ["name"]))


class CheckpointingTest(TestCase):
    def test_it_is_turned_on_by_an_argument_or_by_a_method_at_any_depth(self):
        asked = entry("train.checkpointing", True)
        self.assertTrue(build(with_checkpoint_argument, checkpointing=asked)[0].arguments["use_checkpoint"])
        self.assertTrue(build(around_backbone, checkpointing=asked)[0][0].is_checkpointing)
        module, summary = build(around_backbone)
        self.assertEqual((module[0].is_checkpointing, summary.offers_checkpointing), (False, True))

    def test_a_module_without_it_warns_for_a_file_and_refuses_a_flag(self):
        _, summary = build(with_data, checkpointing=entry("train.checkpointing", True))
        self.assertIn("the figures are without it", summary.warnings[-1])
        with self.refuses("train.checkpointing is on, but"):
            build(with_data, checkpointing=override("train.checkpointing", True))
