"""The ways a scene is put into words."""

import random

from .scenes import SCENES, Scene

_TEMPLATES = {
    "a {colour} {shape} on a {background} background": 4,
    "a {colour} {shape} on {background}": 1,
    "{colour} {shape} on {background}": 1,
    "{colour} {shape}, {background} background": 1,
    "a {background} background with a {colour} {shape}": 1,
    "a picture of a {colour} {shape} on a {background} background": 1,
    "a {colour} {shape}": 1,
}


def _fill(template: str, scene: Scene) -> str:
    return template.format(**vars(scene)).replace("a orange", "an orange")


def describe(scene: Scene) -> str:
    """One of the scene's prompts. It may leave the background open."""
    return _fill(random.choices(list(_TEMPLATES), list(_TEMPLATES.values()))[0], scene)


PROMPTS = sorted({_fill(template, scene) for template in _TEMPLATES for scene in SCENES})
