"""Whole-model initialisation schemes, and `WithInit`, which applies them and users' own rules."""

from jaxnet_init.presets.attention import mimetic
from jaxnet_init.presets.libraries import dl4j, flax, keras, torch
from jaxnet_init.presets.papers import critical, fixup, gpt2, he, self_normalizing
from jaxnet_init.presets.protocol import Preset
from jaxnet_init.presets.reinforcement import ppo
from jaxnet_init.presets.sines import siren

__all__ = [
    "Preset",
    "critical",
    "dl4j",
    "fixup",
    "flax",
    "gpt2",
    "he",
    "keras",
    "mimetic",
    "ppo",
    "self_normalizing",
    "siren",
    "torch",
]
