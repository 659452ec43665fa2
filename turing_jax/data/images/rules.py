"""How pictures are decoded, and how large an input may be. docs/inputs.md states each limit."""

from typing import NamedTuple

MOST_PIXELS, LONGEST_SIDE = 80_000_000, 200_000
# An animation's frame is built on all those before it, so reading each costs more.
MOST_PAGES, MOST_ANIMATION_FRAMES = 5_000, 500
DEEPEST_FOLDER = 64
MOST_ROWS, LONGEST_ROW = 5_000_000, 100_000  # of a table; the second in characters

TOO_MANY_PIXELS = f"it has more than the limit of {MOST_PIXELS:,} pixels"


class PastLimit(ValueError):
    """Known from a header, before any work."""


def check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise PastLimit(TOO_MANY_PIXELS)
    if max(width, height) > LONGEST_SIDE:
        raise PastLimit(f"a side of it is longer than the limit of {LONGEST_SIDE:,} pixels")


class Rules(NamedTuple):
    """A model stores its own. To change what a file decodes to, add a rule."""

    true_colours: bool = True  # profiles, gamma and deep TIFFs are applied
    sized_decoding: bool = True  # large JPEGs shrink as they decode; 16-bit pictures get a range
    proportions: bool = True  # pictures are padded, not stretched
    as_shown: bool = True  # DICOM, profiles, deep colour and white drawings, as viewers show them


NEW_RULES = Rules()  # those of a new model
