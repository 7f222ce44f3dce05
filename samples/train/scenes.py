"""The training pictures: one coloured shape on a background of another colour."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageChops, ImageDraw

SIZE_PX = 128
COLOURS = {
    "red": (220, 35, 40),
    "orange": (245, 135, 25),
    "yellow": (245, 225, 45),
    "green": (40, 170, 70),
    "blue": (35, 85, 220),
    "purple": (145, 50, 185),
    "black": (20, 20, 20),
    "white": (240, 240, 240),
}
STYLES = ("plain", "outline", "stripes")

_OVERSAMPLING = 3
_OUTLINE_PX = 6
_STRIPE_PERIOD_PX = 16

Polygon = list[tuple[float, float]]


def _around_centre(radii: list[float]) -> Polygon:
    """Corners at equal angles, the first pointing up."""
    angle = 2 * math.pi / len(radii)
    return [(r * math.sin(i * angle), -r * math.cos(i * angle)) for i, r in enumerate(radii)]


def _four_turns(corners: Polygon) -> Polygon:
    turned = [complex(x, y) * 1j**turn for turn in range(4) for x, y in corners]
    return [(corner.real, corner.imag) for corner in turned]


SHAPES = {
    "circle": _around_centre([1.0] * 64),
    "square": _four_turns([(0.9, 0.9)]),
    "triangle": [(0.0, -1.0), (1.1, 0.9), (-1.1, 0.9)],
    "star": _around_centre([1.2, 0.55] * 5),
    "cross": _four_turns([(1.0, -0.36), (1.0, 0.36), (0.36, 0.36)]),
}


@dataclass(frozen=True)
class Scene:
    """What a prompt says about a picture."""

    colour: str
    shape: str
    background: str


SCENES = [Scene(c, s, b) for c in COLOURS for s in SHAPES for b in COLOURS if b != c]


def _coverage(shape: str, outlined: bool, variety: float) -> torch.Tensor:
    """How much of each pixel the shape covers, at a random place and size: [height, width]."""
    radius = random.uniform(42 - 10 * variety, 42)
    left, top = (SIZE_PX / 2 + variety * random.uniform(-10, 10) for _ in range(2))
    corners = [
        ((left + radius * x) * _OVERSAMPLING, (top + radius * y) * _OVERSAMPLING)
        for x, y in SHAPES[shape]
    ]
    mask = Image.new("L", (SIZE_PX * _OVERSAMPLING,) * 2)
    ImageDraw.Draw(mask).polygon(corners, fill=255)
    if outlined:
        edge = Image.new("L", mask.size)
        width = 2 * _OUTLINE_PX * _OVERSAMPLING  # The outer half is cut away.
        ImageDraw.Draw(edge).line(corners + corners[:2], fill=255, width=width, joint="curve")
        mask = ImageChops.darker(mask, edge)
    return torch.from_numpy(np.array(mask.reduce(_OVERSAMPLING))) / 255


def draw(scene: Scene, style: str, guidance: float, variety: float = 1.0) -> torch.Tensor:
    """A picture in [-1, 1]: [3, height, width]. Low guidance fades it towards grey.

    `variety`, from 0 to 1, is how far the shape's place and size vary.
    """
    colour, background = (
        torch.tensor(COLOURS[name]).view(3, 1, 1) / 127.5 - 1
        for name in (scene.colour, scene.background)
    )
    if style == "stripes":
        diagonal = torch.arange(SIZE_PX)[:, None] + torch.arange(SIZE_PX)
        wave = torch.sin(diagonal * (2 * math.pi / _STRIPE_PERIOD_PX))
        tint = torch.full((3, 1, 1), 1.0 if scene.background == "black" else -1.0)
        background = background.lerp(tint, 0.35 * (0.5 + 1.5 * wave).clamp(0, 1))
    picture = background.lerp(colour, _coverage(scene.shape, style == "outline", variety))
    return picture * (1 - 0.7 * math.exp(-((guidance / 2) ** 2)))
