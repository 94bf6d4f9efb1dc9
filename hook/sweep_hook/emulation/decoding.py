"""Skips the middle of a generation by transformers, whose steps differ only in their length.

After the second token, the sequences, their masks and the cache of keys and values are lengthened at once. The last
tokens, at which memory peaks, are generated as usual. Beam search, and a generation that keeps something of each step
or has another kind of cache, runs in full.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..patching import on_import, wrap

_TOKENS_AT_EACH_END = 2
_GROWING_CACHES = ("DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer")
_KEPT_OF_EACH_STEP = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")

# Each is called at the end of every token, with the number of tokens that are skipped after it.
on_token: list[Callable[[int], None]] = []


def install() -> None:
    on_import("transformers.generation.utils", lambda module: wrap(module.GenerationMixin, "_sample", _sample))


def _sample(sample: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    config, criteria = kwargs.get("generation_config"), kwargs.get("stopping_criteria")
    keeps_steps = getattr(config, "return_dict_in_generate", False) and any(
        getattr(config, name, False) for name in _KEPT_OF_EACH_STEP
    )
    if criteria is None or criteria.max_length is None or keeps_steps or kwargs.get("streamer") is not None:
        return sample(model, *args, **kwargs)
    jump = _Jump(criteria.max_length)
    wrap(model, "_update_model_kwargs_for_generation", jump.watch_update)
    try:
        return sample(model, *args, **{**kwargs, "stopping_criteria": type(criteria)([jump, *criteria])})
    finally:
        vars(model).pop("_update_model_kwargs_for_generation", None)


class _Jump:
    """It poses as a stopping criterion, since those are given the sequences at the end of each step."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._tokens = 0
        self._earlier: dict[str, Any] = {}  # The model's arguments before they were updated for the second token.
        self._arguments: dict[str, Any] = {}

    def watch_update(self, update: Callable[..., Any], outputs: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        self._tokens += 1
        earlier, updated = dict(arguments), update(outputs, arguments, *args, **kwargs)
        if self._tokens == _TOKENS_AT_EACH_END:
            self._earlier, self._arguments = earlier, updated
        return updated

    def __call__(self, sequences: Any, *_: Any, **__: Any) -> Any:
        earlier, arguments, self._earlier, self._arguments = self._earlier, self._arguments, {}, {}
        count = self._max_length - sequences.shape[1] - _TOKENS_AT_EACH_END
        skips = bool(arguments) and count > 1 and _lengthen_cache(arguments, count)
        if skips:
            for name, value in arguments.items():
                if isinstance(value, torch.Tensor) and value is not earlier.get(name, value):
                    arguments[name] = _continued(earlier[name], value, count)
            sequences.set_(torch.cat([sequences, sequences[:, -1:].expand(-1, count)], 1))
        for listener in on_token:
            listener(count if skips else 0)
        return torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)


def _lengthen_cache(arguments: dict[str, Any], count: int) -> bool:
    """Returns whether it could."""
    cache: Any = arguments.get("past_key_values")
    if cache is None:
        return not arguments.get("use_cache")
    cache = getattr(cache, "self_attention_cache", cache)
    layers = getattr(cache, "layers", None)
    if any(type(it).__name__ not in _GROWING_CACHES for it in (cache, *(layers or ()))):
        return False
    for index in range(len(cache)):
        pair = cache[index] if layers is None else (layers[index].keys, layers[index].values)
        shapes = [(it.shape[:-2], it.shape[-1], it.dtype, it.device) for it in pair if it is not None and it.numel()]
        del pair
        # A sliding window keeps a view of all that it is given, until it is given the next token.
        for length in (count - 1, 1) if shapes else ():
            cache.update(*(torch.empty(*a, length, b, dtype=dtype, device=at) for a, b, dtype, at in shapes), index)
    return True


def _continued(earlier: Any, latest: Any, count: int) -> Any:
    """What a mask or the positions become if they change `count` more times as they just did."""
    grown = [dimension for dimension, (old, new) in enumerate(zip(earlier.shape, latest.shape)) if new > old]
    if not grown:
        return latest + (latest - earlier) * count if earlier.shape == latest.shape else latest
    last, before_last = (it.narrow(grown[0], -1, 1).movedim(grown[0], -1).long() for it in (latest, earlier))
    more = last + (last - before_last).clamp(min=0) * torch.arange(1, count + 1, device=latest.device)
    return torch.cat([latest, more.movedim(-1, grown[0]).to(latest.dtype)], grown[0])
