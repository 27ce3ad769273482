"""What a config's rotary position embeddings mean for long sequences."""

from typing import Any


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """One mapping, or one for each type of layer, or none."""
    found = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [found] if "rope_type" in found else [one for one in found.values() if isinstance(one, dict)]


def depends_on_length(config: Any) -> bool:
    """Whether the frequencies follow the furthest position in a call, so that a prompt's parts differ."""
    return any(one.get("rope_type") in ("dynamic", "longrope") for one in rope_settings(config))


def scaled_context(config: Any, context: int) -> int:
    """How many positions a model has once RoPE's scaling is counted, given those that its config states."""
    reaches = [context]
    for one in rope_settings(config):
        if one.get("rope_type") in ("dynamic", "linear"):
            reaches.append(int(context * one["factor"]))
        elif one.get("rope_type") == "yarn" and one.get("factor"):
            reaches.append(int(one.get("original_max_position_embeddings", context) * one["factor"]))
    return max(reaches)
