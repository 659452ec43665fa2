"""Finding samples that are the same but for saving, turning or noise."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import scipy
from jaxtyping import Float
from PIL import Image

from turing_jax.grouping import Grouping, connected, firsts, group_sizes, merged

Points = Float[np.ndarray, "rows dims"]

# Copies lie at most this share of the way to the next sample. A fixed distance alone would not do:
# pictures from a fixed camera are all close to each other.
_GAP = 0.45
_CHANCE_PAIRS = 0.02  # how many distinct pairs may pass for copies, on average
# A few copies may be half of their class, and many a fifth.
_SMALL_CLUSTER, _PARTS_IF_SMALL, _PARTS_IF_LARGE = 8, 2, 5
_AT_ONCE, _MOST_PROBED = 256, 200
# Past this many rows, each is compared only with those that share a cell with it in some tree.
_MOST_FOR_ALL_PAIRS, _TREES, _MOST_IN_A_CELL = 10_000, 6, 1024

SKETCH_SIZE = 144
FARTHEST = 0.3  # between the sketches of copies; the patterns have length 1
_CONTRAST_WEIGHT = 0.15  # so that a seventh of the contrast is as far as a copy can be
_BLANK_MIDDLE = 0.2  # of the whole picture's contrast
_SIDE, _WAVES, _RINGS, _HARMONICS = 32, 12, 9, 16
_RADII, _ANGLES = np.linspace(1.7, 15, _RINGS)[:, None], np.linspace(0, 2 * np.pi, 64, False)

# In grey levels, at four pixels in five. Saving, noise and turning mostly leave a difference under
# this, and distinct bottles under a fixed camera mostly twice as much.
_SAME_DETAIL, _MOST_PIXELS, _DETAIL_SIDE = 1.2, 0.8, 96
_LEAST_TILT = 3  # degrees; without one, the whole is compared, and not just the middle
_UNSATURATED = 0.7  # the darker share of a picture, which brightening does not cut off
_FINE_RADII = np.sqrt(np.linspace(0.02, 1, 24))[:, None] * 0.42 * _DETAIL_SIDE
_FINE_ANGLES = np.linspace(0, 2 * np.pi, 720, False)


def _cells(x: Points) -> Iterator[np.ndarray]:
    """The leaves of random trees. Each cut goes across the line between two rows, near the middle,
    so that copies, which are very close, are seldom parted in every tree."""
    rng, waiting = np.random.RandomState(0), [np.arange(len(x))] * _TREES
    while waiting:
        if len(rows := waiting.pop()) <= _MOST_IN_A_CELL:
            yield rows
            continue
        along = x[rows] @ np.subtract(*x[rng.choice(rows, 2, replace=False)])
        cut = int(len(rows) * rng.uniform(0.35, 0.65))
        waiting += np.split(rows[np.argpartition(along, cut)], [cut])


def _nearest_outside(
    x: Points, rows: np.ndarray, grouping: Grouping, cells: list[np.ndarray]
) -> np.ndarray:
    """A row whose cells hold only its own group gets any row of another."""
    halves, wanted = np.square(x).sum(1) / 2, np.isin(np.arange(len(x)), rows)
    best, nearest = np.full(len(x), -np.inf), np.where(grouping, 0, grouping.argmax())
    for cell in cells:
        points, asking = x[cell], cell[wanted[cell]]
        for chunk in (asking[at : at + _AT_ONCE] for at in range(0, len(asking), _AT_ONCE)):
            closeness = x[chunk] @ points.T
            closeness -= halves[cell]
            closeness[grouping[chunk, None] == grouping[cell]] = -np.inf
            places = closeness.argmax(1)
            found = closeness[np.arange(len(chunk)), places]
            better = found > best[chunk]
            best[chunk[better]], nearest[chunk[better]] = found[better], cell[places[better]]
    return nearest[rows]


def _links(
    x: Points, rows: np.ndarray, farthest: float, cells: list[np.ndarray]
) -> Iterator[tuple[float, int, int]]:
    """Borůvka's shortest spanning links, from `rows` until each cluster's next link is long."""
    grouping = np.arange(len(x))
    while len(rows) and grouping.any():
        others = _nearest_outside(x, rows, grouping, cells)
        lengths = np.linalg.norm(x[rows] - x[others], axis=1)
        order = np.argsort(lengths, kind="stable")
        best = order[firsts(grouping[rows[order]])]
        yield from zip(lengths[best], rows[best], others[best], strict=True)
        short = best[lengths[best] < farthest]
        grouping = merged(grouping, connected(len(x), rows[short], others[short]))
        rows = np.flatnonzero(np.isin(grouping, grouping[rows[short]]))


def _isolated(
    count: int, links: Iterable[tuple[float, int, int]], farthest: float
) -> Iterator[tuple[list[int], float]]:
    """Yield tight clusters of any size, small ones first, with their longest link over the gap."""
    leader, longest = np.arange(count), np.zeros(count)
    members = [[row] for row in range(count)]
    for length, *ends in sorted(links):
        small, large = sorted(leader[ends], key=lambda side: len(members[side]))
        if small == large:
            continue
        for side in (small, large):
            if members[side][1:] and longest[side] < min(farthest, _GAP * length):
                yield list(members[side]), longest[side] / length
        leader[members[small]], longest[large] = large, length
        members[large] += members[small]


def _telling_gap(x: Points) -> float:
    """The ratio of distances below which a pair is seldom so close by chance.

    Among points that vary in d dimensions, a share g^d has its nearest neighbour within g times the
    distance to the next. So few dimensions need a wider gap.
    """
    from scipy.spatial.distance import cdist

    if len(x) < 8:  # too few to have a sixth neighbour, and a median of those
        return _GAP
    probes = x[:: math.ceil(len(x) / _MOST_PROBED)]
    distances = np.partition(cdist(probes, x), (2, 6), axis=1) + 1e-12
    # The log ratio of the sixth and the second neighbour's distances is about 1.2 / d.
    inverse_dimension = np.median(np.log(distances[:, 6] / distances[:, 2])) / 1.2
    return (_CHANCE_PAIRS / len(x)) ** inverse_dimension


def near_copies(
    x: Points, labels: np.ndarray, farthest: float, start: int = 0, all_pairs: bool = False
) -> Grouping:
    """Group distinct rows that are far closer to each other than to any other.

    Only groups that hold a row from `start` on are looked for.
    """
    if len(x) <= 2:
        return np.arange(len(x))
    x = np.asarray(x - np.median(x, axis=0), np.float32)
    label, class_sizes = group_sizes(labels)
    all_pairs |= len(x) * (len(x) - start) <= _MOST_FOR_ALL_PAIRS**2
    cells, found = [np.arange(len(x))] if all_pairs else list(_cells(x)), []
    links = _links(x, np.arange(start, len(x)), farthest, cells)
    for rows, ratio in _isolated(len(x), links, farthest):
        # A cluster that is much of its class is one of that class's looks, and no set of copies.
        parts = _PARTS_IF_SMALL if len(rows) <= _SMALL_CLUSTER else _PARTS_IF_LARGE
        if len(rows) <= class_sizes[label[min(rows)]] / parts:
            found.append((rows, ratio))

    def within(gap: float) -> Grouping:
        grouping = np.arange(len(x))
        for rows, ratio in found:
            if ratio < gap:
                grouping[rows] = min(rows)
        return grouping

    return within(_telling_gap(x[firsts(within(_GAP))]) if found else _GAP)


def _thumbnails(pixels: np.ndarray, side: int) -> list[np.ndarray]:
    """In grey: the whole, stretched to a square, and the square in its middle."""
    picture, (height, width) = Image.fromarray(pixels.mean(-1, np.float32)), pixels.shape[:2]
    left, top = max(0, width - height) / 2, max(0, height - width) / 2
    return [
        np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR, box), np.float32)
        for box in ((0, 0, width, height), (left, top, width - left, height - top))
    ]


def _rings(square: np.ndarray, radii: np.ndarray, angles: np.ndarray) -> np.ndarray:
    points = (len(square) - 1) / 2 + radii * np.array([np.sin(angles), np.cos(angles)])[:, None]
    return scipy.ndimage.map_coordinates(square, points, order=1)


def _with_contrast(strengths: np.ndarray, contrast: float) -> np.ndarray:
    """The first number parts a picture from a copy that darkness has ruined."""
    pattern = strengths.ravel()[1:]
    pattern = pattern / (np.linalg.norm(pattern) + 1e-3)
    return np.r_[_CONTRAST_WEIGHT * np.log(contrast + 1), pattern]


def sketch(pixels: np.ndarray) -> np.ndarray:
    """Return two views: of the whole, for any stretch, and of the middle, for any angle.

    They are the strengths of its coarse waves without their phases, which mirroring, turning,
    brightening and saving leave alone, and from which it cannot be drawn.
    """
    whole, middle = _thumbnails(pixels, _SIDE)
    waves = abs(scipy.fft.dctn(whole, norm="ortho")[:_WAVES, :_WAVES])
    waves *= np.hypot(*np.indices(waves.shape))
    # A quarter turn exchanges the waves across with those down.
    waves = np.where(np.tri(_WAVES), np.maximum(waves, waves.T), np.minimum(waves, waves.T))
    stretched = _with_contrast(waves, whole.std())

    rings = _rings(middle, _RADII, _ANGLES)
    if rings.std() < _BLANK_MIDDLE * whole.std():  # a blank middle would match every other
        return np.stack([stretched, stretched])
    around = abs(np.fft.rfft(rings - rings.mean())[:, :_HARMONICS]) * np.arange(1, _HARMONICS + 1)
    return np.stack([stretched, _with_contrast(around, rings.std())])


def _difference(a: np.ndarray, b: np.ndarray) -> float:
    """At most pixels, once the brightness and the contrast of `b` are fitted to those of `a`."""
    darker = a <= np.quantile(a, _UNSATURATED)
    a, b = a[darker] - a[darker].mean(), b[darker] - b[darker].mean()
    rest = a - b * (a @ b) / (b @ b + 1e-6)
    return float(np.quantile(abs(rest - np.median(rest)), _MOST_PIXELS))


def same_details(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two pictures agree pixel by pixel, under some mirroring and turn."""
    (whole, middle), (other, its_middle) = (
        [scipy.ndimage.gaussian_filter(each, 1) for each in _thumbnails(pixels, _DETAIL_SIDE)]
        for pixels in (a, b)
    )
    pairs = [(whole, np.rot90(x, k)) for x in (other, other.T) for k in range(4)]
    rings, theirs = (_rings(each, _FINE_RADII, _FINE_ANGLES) for each in (middle, its_middle))
    for x in (theirs, theirs[:, ::-1]):
        agreement = np.fft.irfft((np.fft.rfft(rings) * np.fft.rfft(x).conj()).sum(0))
        tilt = np.degrees(_FINE_ANGLES[turn := agreement.argmax()]) % 90
        pairs += [(rings, np.roll(x, turn, 1))] * int(_LEAST_TILT < tilt < 90 - _LEAST_TILT)
    return any(_difference(*pair) < _SAME_DETAIL for pair in pairs)
