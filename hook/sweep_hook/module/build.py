"""Builds the user's module from the config."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable

from torch import nn

from ..torch.checkpointing import SWITCHES, switches_of
from . import config_objects, names
from .arguments import Call
from .importing import instantiate, locate
from .job import DEFAULT_CHANNELS, DEFAULT_SIDE, Entry, Job
from .refusal import Refusal, refusing
from .summary import Summary

# These libraries' factories take facts about the data through `**kwargs`, so that no signature shows it.
_DATA_IN_KWARGS = {
    "timm.": {"in_channels": "in_chans", "num_classes": "num_classes"},
    "torchvision.models.": {"num_classes": "num_classes"},
    "transformers.": {"num_classes": "num_labels"},
}
# What a constructor that cannot do without it is given, if there is no config.
_DATA_WITHOUT_CONFIG = {"in_channels": DEFAULT_CHANNELS, "num_classes": 1, "image_size": [DEFAULT_SIDE] * 2}
# A default of so few classes hardly changes the memory.
_FEW_CLASSES = 4
_CLASS_KEYS = ("name", "type", "arch")


def build_module(job: Job, summary: Summary) -> nn.Module:
    factory = locate(job.target)
    if not callable(factory):
        raise Refusal(f"{job.target} is a {type(factory).__name__}; name a class, or a function that makes a module")
    if getattr(factory, "__module__", "").startswith("transformers.models.auto"):
        factory = getattr(factory, "from_config", factory)  # An auto class cannot be called.
    with refusing(f"cannot build {job.target}"):
        module = _Builder(job, summary).build(factory)
    if not isinstance(module, nn.Module):
        raise Refusal(f"{job.target} gave a {type(module).__name__}, not a torch.nn.Module")

    if job.weights is not None:
        with refusing(f"--weights: cannot load {job.weights}"):
            locate("safetensors.torch:load_model")(module, job.weights)
    _set_checkpointing(module, job, summary)
    return module.train()


class _Builder:
    def __init__(self, job: Job, summary: Summary) -> None:
        self.job = job
        self.summary = summary

    def build(self, factory: Callable[..., Any]) -> Any:
        entries = [entry for entry in self.job.arguments if entry.name != "_args_"]
        listed = next((entry for entry in self.job.arguments if entry.name == "_args_"), None)
        positional = [] if listed is None else instantiate(listed.read())
        call = Call(factory, self.job.target)
        for name in list(call.parameters)[: len(positional)]:
            del call.parameters[name]

        section_parameter = config_objects.parameter_for_section(call, entries)
        if section_parameter is None:
            self._pass_keys(call, entries, is_config_class=False)
        else:
            call.arguments[section_parameter] = self._config_object(call, section_parameter, entries)
            call.pass_named(entries)
            self._pass_data(call)
        call.refuse_missing("model")
        self.summary.defaults[:0] = call.defaults_left()
        return factory(*positional, **call.arguments)

    def _config_object(self, call: Call, parameter: str, entries: list[Entry]) -> Any:
        config_class = config_objects.class_of(call, parameter, entries)
        if config_class is not None:
            config_call = Call(config_class, config_class.__name__)
            self._pass_keys(config_call, entries, is_config_class=True)
            config_call.refuse_missing("model")
            self.summary.defaults += config_call.defaults_left()
            return config_class(**config_call.arguments)

        # The constructor may never read a key that has no value, so such a key is only left out.
        values = {entry.name: instantiate(entry.value) for entry in entries if entry.problem is None}
        data: dict[str, Any] = {}
        for fact, usual_names in self.job.argument_names.items():
            given = self.job.data.get(fact)
            if given is None:
                continue
            data.update(dict.fromkeys(usual_names, given.value))
            name = next((name for name in usual_names if name in values), None)
            # In a section, `out_channels` is as likely to be the width of a layer as the number of classes.
            if name is not None and not name.startswith("out") and given.is_override:
                values[name] = _in_form_of(values[name], given.value)
        self.summary.passed.append(f"the whole section as {parameter}")
        self.summary.left_out += [entry.name for entry in entries if entry.problem is not None]
        return config_objects.whole_section(call, parameter, values, data)

    def _pass_keys(self, call: Call, entries: list[Entry], is_config_class: bool) -> None:
        others = call.pass_named(_with_chosen_section_opened(entries, call))
        choice = call.first_of(names.FACTORY_CHOICE)
        class_key = next((entry for entry in others if entry.name in _CLASS_KEYS), None)
        if choice is not None and choice not in call.arguments and class_key is not None:
            call.pass_entry(choice, class_key)
            others.remove(class_key)

        # A key such as `num_classes` reaches a parameter such as `classes` as a fact about the data.
        data_paths = {self.job.data[fact].path for fact in self._data_parameters(call) if fact in self.job.data}
        others = [entry for entry in others if entry.path not in data_paths]
        unknown = [entry for entry in others if not (entry.is_for_training or entry.names_class or entry.is_disabled)]
        # The top level of a config also holds the keys of the trainer and of the data.
        for_the_model = [entry for entry in unknown if entry.is_override or not self.job.arguments_are_top_level]
        call.refuse_typos(for_the_model)
        if call.takes_any_name:
            for entry in unknown if is_config_class else for_the_model:
                call.pass_entry(entry.name, entry)
                others.remove(entry)
                self.summary.swallowed.append(entry.name)
            self.summary.swallowed_by = call.catch_all
        # The size of the input has its effect even if the constructor does not ask for it.
        size_paths = [self.job.data[fact].path for fact in ("image_size", "sequence_length") if fact in self.job.data]
        call.refuse_unused([entry for entry in others if not (entry.is_for_training or entry.path in size_paths)])

        self._pass_data(call)
        self._pass_checkpointing(call)
        self.summary.passed[:0] = call.entries
        self.summary.left_out += [entry.name for entry in others if entry.name not in ("_target_", "class_path")]

    def _data_parameters(self, call: Call) -> dict[str, str]:
        """The parameter for each fact about the data that the callable asks for."""
        library = getattr(call.function, "__module__", None) or ""
        hidden = next((table for prefix, table in _DATA_IN_KWARGS.items() if library.startswith(prefix)), {})
        found = {fact: call.first_of(usual_names) for fact, usual_names in self.job.argument_names.items()}
        return {**(hidden if call.takes_any_name else {}), **{fact: name for fact, name in found.items() if name}}

    def _pass_data(self, call: Call) -> None:
        """The model's own key comes first, unless the command line changes the data."""
        for fact, name in self._data_parameters(call).items():
            given, own = self.job.data.get(fact), call.entries.get(name)
            if own is not None and own.value is not None and (own.is_override or not (given and given.is_override)):
                continue
            if given is not None:
                value = given.value
            elif call.is_required(name) and (not self.job.has_config or fact != "num_classes"):
                value = _DATA_WITHOUT_CONFIG[fact]
            else:
                self._note_default(fact, call, name)
                continue
            default = call.parameters[name].default if name in call.parameters else None
            call.arguments[name] = _in_form_of(default if own is None else own.value, value)
            call.entries.pop(name, None)
            self.summary.passed.append(f"{name}={call.arguments[name]}")

    def _note_default(self, fact: str, call: Call, name: str) -> None:
        """For a fact about the data that the config lacks."""
        default = call.parameters[name].default if name in call.parameters and name not in call.arguments else None
        if fact == "image_size" and isinstance(default, (int, tuple, list)):
            self.job.data[fact] = Entry(name, name, call.title, default if isinstance(default, int) else list(default))
        elif fact == "num_classes" and isinstance(default, int) and default > _FEW_CLASSES:
            self.summary.warnings.append(
                f"the config has no number of classes, so {name} keeps its default of {default}; "
                "pass --set dataset.num_classes=N"
            )

    def _pass_checkpointing(self, call: Call) -> None:
        name, asked = call.first_of(names.CHECKPOINTING), self.job.checkpointing
        if name is None:
            return
        if asked is not None and (asked.is_override or name not in call.arguments):
            call.pass_entry(name, asked)
        self.summary.offers_checkpointing = True
        self.summary.is_checkpointing = bool(call.arguments.get(name))


def _with_chosen_section_opened(entries: list[Entry], call: Call) -> list[Entry]:
    """A config for several networks has a section for each, and says which one counts, as `TYPE: swin` does `SWIN`."""
    chosen = {
        names.normalize(it.value) for it in entries if it.name.lower() in _CLASS_KEYS and isinstance(it.value, str)
    }
    chosen -= set(map(names.normalize, call.parameters))
    opened = []
    for entry in entries:
        if names.normalize(entry.name) in chosen and isinstance(entry.value, dict):
            opened += [
                replace(entry, name=key, path=f"{entry.path}.{key}", value=it) for key, it in entry.value.items()
            ]
        else:
            opened.append(entry)
    return opened


def _in_form_of(example: Any, value: Any) -> Any:
    """A constructor whose image size is one number gets a square's side, and one with a pair gets a pair."""
    if isinstance(example, (list, tuple)) and isinstance(value, int):
        return (value,) * len(example)
    if not isinstance(value, list):
        return value
    is_square = len(set(value)) == 1
    return value[0] if is_square and isinstance(example, int) else tuple(value)


def _set_checkpointing(module: nn.Module, job: Job, summary: Summary) -> None:
    switches = switches_of(module)
    summary.offers_checkpointing |= bool(switches)
    asked = job.checkpointing
    if asked is None or not asked.value or summary.is_checkpointing:
        return
    if switches:
        with refusing(f"cannot turn checkpointing on in {job.target}"):
            for switch in switches:
                switch()
        summary.is_checkpointing = True
    elif not any(entry.path == asked.path for entry in job.arguments if entry.name not in summary.left_out):
        problem = f"is on, but {job.target} has neither {' nor '.join(SWITCHES)}"
        if asked.is_override:
            raise asked.refusal(problem)
        summary.warnings.append(f"{asked.refusal(problem)}: the figures are without it")
