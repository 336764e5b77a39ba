"""Reads a config's rotary settings, as transformers does."""

import math
from dataclasses import replace

from ..checkpoint import Fields
from ..errors import SetupError
from ..models.decoder.rope import LinearScaling, Llama3Scaling, RopeSpec, YarnScaling

_PLAIN, _SCALED = ("default", "mrope"), ("linear", "llama3", "yarn")


def read_rope(
    config: Fields,
    head_size: int,
    default_theta: float,
    default_share: float | None = None,
    interleaved: tuple[int, ...] = (),
) -> tuple[RopeSpec, int]:
    """Also returns the context. Only a model with a `default_share` of each head can leave the rest unturned.

    `interleaved` is the default mrope_section of a model whose axes take turns. Those need not add up.
    """
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    if any(isinstance(value, dict) for rope in (newer, older) for value in rope.values.values()):
        raise SetupError(f"{config.file}: rotary settings for each type of layer are not supported.")
    rope, winner = newer.overlaid(older), older if older.values else newer
    kind = winner.get("rope_type", str, winner.get("type", str, "default"))
    if kind not in _PLAIN + _SCALED:
        raise SetupError(f"{config.file}: rotary scaling of type {kind!r} is not supported; {', '.join(_SCALED)} are.")

    outer_theta = _positive(config, "rope_theta", default_theta)
    theta, size = _positive(rope, "rope_theta", outer_theta), head_size
    if kind in _SCALED and winner.get("rope_theta", float, outer_theta) != theta:
        raise SetupError(
            f"{config.file} has 'rope_scaling' beside 'rope_parameters', whose rope_theta transformers then ignores.",
            f"Move the settings for {kind} into 'rope_parameters'.",
        )
    if default_share is None:
        for settings in (config, rope):
            settings.require(partial_rotary_factor=1)
    else:
        size = int(head_size * _positive(config.overlaid(rope), "partial_rotary_factor", default_share))
    if size % 2 or not 0 < size <= head_size:
        raise SetupError(f"{config.file}: rotary positions cannot turn {size} of a head's {head_size} values.")
    sections = tuple(rope.get("mrope_section", list, list(interleaved)))
    if sections and (
        [type(section) for section in sections] != [int] * 3 or not (interleaved or 2 * sum(sections) == size)
    ):
        raise SetupError(f"{config.file}: mrope_section should be three numbers that add up to {size // 2}.")
    spec, context = RopeSpec(size, theta, sections, bool(interleaved)), config.count("max_position_embeddings")
    return (spec, context) if kind in _PLAIN else _scaled(spec, kind, rope.overlaid(_trained_context(config)), context)


def _trained_context(config: Fields) -> Fields:
    """Outside the rotary settings, this key wins."""
    key = "original_max_position_embeddings"
    return replace(config, values={key: config.values.get(key)})


def _scaled(spec: RopeSpec, kind: str, rope: Fields, context: int) -> tuple[RopeSpec, int]:
    """Users add linear or YaRN scaling and leave max_position_embeddings as it was; Llama 3's counts it in."""
    trained = rope.count("original_max_position_embeddings", context)
    factor = _positive(rope, "factor", context / trained if kind == "yarn" else None)
    longer = max(context, int(trained * factor))
    if kind == "linear":
        return replace(spec, scaling=LinearScaling(factor)), longer
    if kind == "llama3":
        few, many = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
        if few >= many:
            raise SetupError(f"{rope.file}: low_freq_factor should be below high_freq_factor.")
        return replace(spec, scaling=Llama3Scaling(factor, trained, (few, many))), context

    def amplitude(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    own, of_all = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    usual = amplitude(own) / amplitude(of_all) if own and of_all else amplitude(1)
    turns = _positive(rope, "beta_slow", 1.0), _positive(rope, "beta_fast", 32.0)
    scaling = YarnScaling(factor, trained, turns, rope.get("truncate", bool, True))
    return replace(spec, scaling=scaling, amplitude=rope.get("attention_factor", float, usual)), longer


def _positive(settings: Fields, key: str, default: float | None = None) -> float:
    if not 0 < (value := settings.get(key, float, default)) < math.inf:
        raise SetupError(f"{settings.file}: {key!r} should be above 0, not {value}.")
    return value
