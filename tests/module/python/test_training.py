import torch
from torch import nn

from support import BATCH, TestCase, class_key, entries, entry, override, sample, train

IMAGES = {"image_size": [8, 6]}
targets_seen = []


class Wrapped(nn.Module):
    """Two heads, whose outputs `wrap` puts together."""

    def __init__(self, wrap, classes=3):
        super().__init__()
        self.wrap = wrap
        self.main, self.small = nn.Conv2d(2, classes, 1), nn.Conv2d(2, classes, 2, stride=2)

    def forward(self, image):
        return self.wrap(self.main(image), self.small(image))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4), nn.Linear(4, 11)

    def forward(self, x):
        return self.head(self.embedding(x))


class LanguageWithLoss(Language):
    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.step = nn.Conv2d(1, 1, 1), nn.Embedding(3, 1)

    def forward(self, image, step, *, attention_mask):
        return self.conv(image) * attention_mask[:, None] + self.step(step)[:, :, None, None]


def loss_of_mapping(output, target):
    return nn.functional.cross_entropy(output["mine"], target)


def loss_with_channel(logits, target):
    targets_seen.append(target)
    return -logits.log_softmax(1).gather(1, target)


def broken_loss(logits, target):
    raise ValueError("my own mistake")


def first_head(**fields):
    return Wrapped(lambda main, small: main, **fields)


def trained_layers(module):
    return [name for name, layer in module.named_children() if layer.weight.grad is not None]


class InputsTest(TestCase):
    def test_the_first_convolution_tells_the_channels_and_the_number_of_sides(self):
        self.assertEqual(train(nn.Conv3d(4, 2, 1), {"image_size": 5})[1].inputs, ["4x5x5x5:float32"])
        _, summary = train(nn.Sequential(nn.LazyConv2d(2, 1)))
        self.assertEqual((summary.inputs, summary.parameters), (["3x256x256:float32"], 8))
        self.assertIn("no image size", summary.warnings[0])

    def test_tokens_need_a_length_and_get_labels_if_the_module_takes_them(self):
        _, summary = train(Language(), {"sequence_length": 7})
        self.assertEqual((summary.inputs, summary.loss), (["x=7:int64"], "ce"))
        _, summary = train(LanguageWithLoss(), inputs=[sample([7])])
        self.assertEqual((summary.inputs, summary.loss), (["7:int64", "targets=7:int64"], "the module's own"))
        with self.refuses("takes tokens.*--input x=1024:int64"):
            train(Language())

    def test_several_inputs_go_by_position_or_by_name(self):
        inputs = [sample([1, 4, 4]), sample([], dtype="int64"), sample([4, 4], "attention_mask")]
        trainer, _ = train(Conditioned(), inputs=inputs)
        self.assertTrue(trainer.batch.named["attention_mask"].eq(1).all())
        with self.refuses("forward takes image, step, attention_mask.*--input"):
            train(Conditioned(), inputs=inputs[:2])

    def test_a_shape_that_nothing_tells_is_not_guessed(self):
        with self.refuses("--input"):
            train(nn.Linear(4, 2))


class OutputsTest(TestCase):
    def test_the_loss_reaches_the_heads_that_a_trainer_would_train(self):
        for name, wrap, layers in [
            ("tensor", lambda main, small: main, ["main"]),
            ("mapping", lambda main, small: {"features": small, "seg_logits": main}, ["main"]),
            ("auxiliary head", lambda main, small: {"out": main, "aux": small}, ["main", "small"]),
            ("deep supervision", lambda main, small: [main, small], ["main", "small"]),
            ("stacked heads", lambda main, small: torch.stack([main[..., :4, :3], small], 1), ["main", "small"]),
            ("own loss", lambda main, small: {"loss": small.mean(), "logits": main}, ["small"]),
            ("own losses", lambda main, small: {"loss_a": main.sum(), "loss_b": small.sum()}, ["main", "small"]),
        ]:
            with self.subTest(name):
                trainer, _ = train(Wrapped(wrap), IMAGES)
                self.assertEqual(trained_layers(trainer.module), layers)

    def test_an_output_without_a_prediction_is_refused(self):
        with self.refuses("neither a loss nor a prediction"):
            train(Wrapped(lambda main, small: {"mask": main.argmax(1)}), IMAGES)

    def test_classes_that_did_not_reach_the_module_are_warned_of(self):
        self.assertIn("is 10, but the output has 3", train(first_head(), {**IMAGES, "num_classes": 10})[1].warnings[0])


class LossesTest(TestCase):
    def test_each_name_gives_a_finite_loss_for_one_class_and_for_several(self):
        for names, shown in [
            (["DiceCELoss"], "dice_ce"),
            (["dice", "focal"], "dice + focal"),
            (["cross_entropy"], "ce"),
            (["BCEWithLogitsLoss"], "BCEWithLogitsLoss"),
            (["mse"], "MSELoss"),
            (["torch.nn.CrossEntropyLoss"], "torch.nn.CrossEntropyLoss"),
        ]:
            for classes in (1, BATCH, 3):
                with self.subTest(shown, classes=classes):
                    trainer, summary = train(first_head(classes=classes), IMAGES, loss=entry("loss.name", names))
                    self.assertEqual(summary.loss, shown)
                    self.assertTrue(trainer.forward()[1].isfinite())
                    self.assertEqual(len(trainer.objective.targets), 1)

    def test_a_users_loss_gets_the_output_and_the_target_that_it_can_use(self):
        module = Wrapped(lambda main, small: {"mine": main, "loss": small.mean()})
        train(module, IMAGES, loss=override("loss.name", [f"{__name__}:loss_of_mapping"]))
        self.assertEqual(trained_layers(module), ["main"])
        train(first_head(), IMAGES, loss=override("loss.name", [f"{__name__}:loss_with_channel"]))
        self.assertEqual((targets_seen[-1].shape, targets_seen[-1].dtype), ((BATCH, 1, 8, 6), torch.int64))
        with self.refuses("my own mistake"):
            train(first_head(), IMAGES, loss=override("loss.name", [f"{__name__}:broken_loss"]))

    def test_an_unknown_loss_warns_in_a_file_and_is_refused_in_a_flag(self):
        _, summary = train(first_head(), IMAGES, loss=entry("loss.name", ["lovasz"]))
        self.assertEqual((summary.loss, len(summary.warnings)), ("dice_ce", 1))
        with self.refuses("is lovasz"):
            train(first_head(), IMAGES, loss=override("loss.name", ["lovasz"]))


class StepTest(TestCase):
    def test_every_optimizer_of_pytorch_changes_the_weights(self):
        names = [name for name, value in vars(torch.optim).items() if isinstance(value, type) and name != "Optimizer"]
        self.assertGreater(len(names), 12)
        for name in names:
            with self.subTest(name):
                module = Language()
                module.embedding.sparse = name == "SparseAdam"
                before = [parameter.clone() for parameter in module.parameters()]
                trainer, _ = train(module, {"sequence_length": 3}, optimizer=entry("optimizer.name", name.lower()))
                self.assertIs(type(trainer.optimizers[0]), getattr(torch.optim, name))
                self.assertFalse(any(map(torch.equal, before, module.parameters())))

    def test_the_optimizer_gets_its_own_keys_alone(self):
        name = class_key("optimizer", "Adam")
        keys = entries("optimizer", {"name": name, "amsgrad": True, "momentum": 0.9, "betas": [0.5, 0.9]})
        _, summary = train(first_head(), IMAGES, optimizer=entry("optimizer.name", "Adam"), optimizer_arguments=keys)
        self.assertEqual(summary.optimizer, "Adam(amsgrad=True, betas=(0.5, 0.9))")
        with self.refuses("is lion; torch.optim has .*AdamW"):
            train(first_head(), IMAGES, optimizer=entry("optimizer.name", "lion"))

    def test_the_precision_and_the_extras_are_the_jobs(self):
        trainer, _ = train(first_head(), IMAGES, precision="bf16", ema=True, gradient_buckets=True)
        self.assertEqual(trainer.forward()[0].dtype, torch.bfloat16)
        self.assertEqual((len(trainer.averages), trainer.buckets.numel()), (4, 4 * (9 + 27)))
        self.assertTrue(train(first_head(), IMAGES, precision="f16")[0].scaler.is_enabled())
