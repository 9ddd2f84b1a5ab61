"""The colours of classes, and of stains."""

import colorsys
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fewpatch.slides.readers.pyramid import Colour

# Okabe and Ito's palette without its black, then five of Paul Tol's muted colours.
_PALETTE = "d55e00 0072b2 009e73 f0e442 cc79a7 56b4e9 e69f00 332288 882255 999933 44aa99 117733"
_DISTINCT = 60  # in RGB


def class_colours(n: int) -> list[Colour]:
    """A colour for each of n classes; class i has the same one whatever n is. The first seven are colour-blind safe."""
    colours = [(red, green, blue) for red, green, blue in map(bytes.fromhex, _PALETTE.split())]
    for index in range(n - len(colours)):
        red, green, blue = colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.65, (0.9, 0.7, 0.5)[index % 3])
        colours.append((round(255 * red), round(255 * green), round(255 * blue)))
    return colours[:n]


# Optical densities in R, G and B of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], dtype=np.float32)


def is_distinct(colour: Colour, others: Iterable[Colour]) -> bool:
    """Whether a colour can be told from each of the others."""
    return all(math.dist(colour, other) > _DISTINCT for other in others)


def choose_colours(classes: Sequence[str], own: Mapping[str, Colour]) -> dict[str, Colour]:
    """A colour for each class: its `own`, unless another class has the same, else one of the palette that is free."""
    counts = Counter(own[name] for name in classes if name in own)
    colours = {name: own[name] for name in classes if name in own and counts[own[name]] == 1}
    palette = class_colours(2 * len(classes))
    for number, name in enumerate(classes):
        if name not in colours:
            free = (colour for colour in palette[number:] + palette if is_distinct(colour, colours.values()))
            colours[name] = next(free, palette[number])
    return {name: colours[name] for name in classes}
