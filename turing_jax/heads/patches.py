"""The head of inspection: a Gaussian process's variance at every patch, and the picture's layout.

Each product has its own, and its own known defects. docs/inspection.md has the method.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from turing_jax.calibration import outliers
from turing_jax.calibration.inspection import FEWEST_GROUPS, InspectionVerdict, Product
from turing_jax.calibration.verdict import MAP, PRODUCT, RAW_MAP, SCORE, HeadOutputs
from turing_jax.config import Config
from turing_jax.data.discovery.masks import marked_patches, with_true_masks
from turing_jax.data.groups import check_subfolders
from turing_jax.data.samples import Images, Samples
from turing_jax.data.turns import turned_copies
from turing_jax.grouping import group_sizes, limit
from turing_jax.heads import known_defects, layout
from turing_jax.heads.coreset import OUT_OF_REACH, fit_process, gaps_under, standardised
from turing_jax.heads.known_defects import Peaks
from turing_jax.heads.scorer import (
    DETECTORS_INPUT,
    RAW_OUTPUTS,
    Description,
    Encoded,
    Fitting,
    Head,
    Scored,
)
from turing_jax.models.state import Arrays, stored_as
from turing_jax.posthoc.neighbours import squared_distances

State = dict[str, Mapping[str, Any]]  # of one product: the arrays of each of `_PARTS`

_PARTS = ("picture", "patches", "defects")
_LOOKS = 64  # pictures of each product, by which it is known
# Good pictures have a long tail, and a rare one that is set aside makes false alarms of its like.
_FAR_EVIDENCE = 10.0
_FEWEST_OF_A_VARIANT = 5  # a group this large is a rare look of the part, and no stray defect


def _stacked(arrays: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """The products' arrays, filled up with points that are out of reach and have no weight."""
    found = {}
    for name in set().union(*arrays):
        shape = np.max([each[name].shape for each in arrays if each], axis=0)
        found[name] = np.full((len(arrays), *shape), OUT_OF_REACH * (name == "points"), np.float32)
        for product, each in enumerate(arrays):
            if each:
                found[name][product][tuple(map(slice, each[name].shape))] = each[name]
    return found


def _raw(features: Any, evidence: Any) -> dict[str, Any]:
    xp, logits = evidence.__array_namespace__(), 0 * evidence[:, :1]
    return {
        "logits": logits,
        "features": features,
        "exit_logits": logits[:, None],
        "exit_variances": -xp.expm1(-xp.exp(evidence)),
    }


class Patches(Head):
    """It takes the rows of `PatchTokens`. With several products, each array has a row for each."""

    array_keys = stored_as(*_PARTS, "looks")
    sources, offers, verdict_class = ("picture", "patches"), RAW_OUTPUTS, InspectionVerdict
    outlier_deviations = 3.5  # most defects lie nearer than 6, and would set the threshold

    def __init__(
        self, description: Description, grid: tuple[int, int], token_shape: tuple[int, int]
    ) -> None:
        self.grid, self.token_shape, self.constants = grid, token_shape, description.constants
        self.products, self.reader = description.products, description.reader
        self.gates = (self.constants.picture_gate,)
        self.reported = (MAP, PRODUCT) if self.products else (MAP,)
        self.peak = min(self.constants.peak_patches, grid[0] * grid[1])
        self.picture, self.patches, self.defects, self.looks = (Arrays() for _ in range(4))

    @property
    def score_names(self) -> tuple[str, ...]:
        return self.sources

    def cells(self, x: Any, side: int) -> Any:
        """Of the last depth."""
        last = x.reshape(x.shape[0], -1, *self.token_shape)[:, :, -1]
        return layout.cells_of(last, self.grid, side)

    def _of_picture(self, picture: Mapping[str, Any], x: Any) -> Any:
        cells = self.cells(x, self.constants.picture_cells)
        if "root" in picture:  # Up to format 7, it was a Gaussian process of one cell.
            return gaps_under(picture, standardised(picture, cells))
        return layout.evidence(cells, picture["points"], self.constants.worst_cells)

    def _local(self, x: Any) -> Any:
        """The patches of all the pictures, one after the other."""
        return x.reshape(x.shape[0], -1, *self.token_shape)[:, 1:].reshape(-1, *self.token_shape)

    def _in_contrast(self, gaps: Any) -> Any:
        """A defect stands out. What is unusual all over, as other light is, counts for less."""
        return gaps - self.constants.background_share * gaps.mean(-1, keepdims=True)

    def _evidence(self, state: State, x: Any) -> tuple[Any, Any, Any]:
        """Of each picture, and of each patch before any defect is known; and the patches' rows."""
        rows = standardised(state["patches"], self._local(x))
        gaps = gaps_under(state["patches"], rows).reshape(x.shape[0], -1)
        return self._of_picture(state["picture"], x), self._in_contrast(gaps), rows

    def _judged(self, state: State, x: Array) -> tuple[Array, Array]:
        of_picture, of_patches, rows = self._evidence(state, x)
        if state["defects"]:
            of_patches = known_defects.raised(state["defects"], rows, of_patches, self.constants)
        return of_picture, of_patches

    def _product_of(self, whole: Any) -> Any:
        """That of the nearest training picture."""
        products, count, dims = self.looks["points"].shape
        distances = squared_distances(whole, self.looks["points"].reshape(-1, dims))
        return (-distances.reshape(-1, products, count).min(-1)).argmax(-1)

    def _outputs(self, of_picture: Any, of_patches: Any, highest: Any) -> dict[str, Any]:
        evidence = of_picture.__array_namespace__().stack([of_picture, highest.mean(-1)], axis=1)
        logits = 0 * evidence[:, :1]
        return {
            **HeadOutputs(evidence, logits, logits.argmax(-1)).named(),
            **{SCORE + name: evidence[:, at] for at, name in enumerate(self.sources)},
            RAW_MAP: of_patches.reshape(len(evidence), *self.grid),
        }

    def __call__(self, x: Array) -> dict[str, Any]:
        state: State = {name: getattr(self, name).all() for name in _PARTS}
        with jax.default_matmul_precision("highest"):
            whole, found = self.cells(x, 1).reshape(x.shape[0], -1), {}
            if self.products:
                found[PRODUCT] = self._product_of(whole)
                own = jax.tree.map(lambda array: jnp.asarray(array)[found[PRODUCT]], state)
                of_picture, of_patches = (y[:, 0] for y in jax.vmap(self._judged)(own, x[:, None]))
            else:
                of_picture, of_patches = self._judged(state, x)
        found |= self._outputs(of_picture, of_patches, jax.lax.top_k(of_patches, self.peak)[0])
        given = _raw(whole, found["raw_evidence"])
        return found | given | {DETECTORS_INPUT + name: value for name, value in given.items()}

    # Fitting, a product at a time.

    def _states(self) -> list[State]:
        state = {name: getattr(self, name).all() for name in _PARTS}
        rows = range(len(self.products))
        return [jax.tree.map(lambda array, at=at: array[at], state) for at in rows] or [state]

    def _store(self, states: list[State]) -> None:
        for name in _PARTS:
            arrays = [state[name] for state in states]
            setattr(self, name, Arrays(**(_stacked(arrays) if self.products else arrays[0])))

    def _wholes(self, tokens: Images) -> np.ndarray:
        return np.array([self.cells(tokens[[row]], 1).ravel() for row in range(len(tokens))])

    def _peaks(self, of_picture: Any, of_patches: Any, rows: Any, mask: str = "") -> Peaks:
        marked = marked_patches(mask, self.reader, self.grid)
        return Peaks.of(of_picture, of_patches, rows, marked, self.constants.defect_patches)

    def new_peaks(self, state: State, samples: Samples, tokens: Images) -> list[Peaks]:
        """Of pictures that the state was not fitted on."""
        masks, found = [""] * len(samples) if samples.masks is None else samples.masks, []
        for row, mask in enumerate(masks):
            (of_picture,), (of_patches,), rows = self._evidence(state, tokens[[row]])
            found.append(self._peaks(of_picture, of_patches, rows, mask))
        return found

    def _solve(
        self, tokens: Images, groups: np.ndarray, judged: int, config: Config
    ) -> tuple[State, list[Peaks]]:
        """Also return the peaks of the first `judged` pictures, had their groups been left out."""
        ridge, count = config.solved.ridge, config.inspect.points
        side, worst = self.constants.picture_cells, self.constants.worst_cells
        cells = np.concatenate([self.cells(tokens[[row]], side) for row in range(len(tokens))])
        points, of_picture = layout.fit(cells, groups, judged, worst)

        def local(row: int) -> np.ndarray:
            return self._local(tokens[[row]])

        patches, gaps = fit_process(local, groups, judged, count, ridge)
        peaks = [
            self._peaks(of_picture[row], of_patches, standardised(patches, local(row)))
            for row, of_patches in enumerate(self._in_contrast(gaps))
        ]
        return {"picture": {"points": points}, "patches": patches, "defects": {}}, peaks

    def scored(self, samples: Samples, peaks: list[Peaks]) -> Scored:
        of_picture = np.array([each.of_picture for each in peaks], np.float32)
        of_patches = np.reshape([each.of_patches for each in peaks], (-1, *self.grid))
        highest = np.sort(of_patches.reshape(len(peaks), math.prod(self.grid)))[:, -self.peak :]
        found = self._outputs(of_picture, of_patches, highest)
        own = {name: found[name] for name in (RAW_MAP, *(SCORE + each for each in self.sources))}
        return Scored(samples, HeadOutputs.of(found), own)

    def learn_good(
        self, samples: Samples, tokens: Images, fitting: Fitting
    ) -> tuple[State, Samples, list[Peaks]]:
        """Of one product. Also return those that it has learnt, and their left-out peaks."""
        config, dataset, every = fitting.config, fitting.dataset, np.ones(len(samples), bool)
        copies, originals = turned_copies(samples, config.inspect.turns)
        tokens = tokens + fitting.encode(copies, "turned copies") if copies else tokens
        originals = np.r_[np.arange(len(samples)), originals]

        def solved(groups: np.ndarray, kept: np.ndarray) -> tuple[State, list[Peaks], np.ndarray]:
            used = kept[originals]
            of_used = groups[originals][used]
            state, peaks = self._solve(tokens.select(used), of_used, kept.sum(), config)
            return state, peaks, self.scored(samples, peaks).head.raw_evidence[:, -1:]

        state, peaks, evidence = solved(samples.groups, every)
        if dataset.guessed_groups:
            check_subfolders(evidence, solved(samples.copies, every)[2])
        far = outliers.far_out(evidence, samples.labels, samples.groups, _FAR_EVIDENCE)
        group, sizes = group_sizes(samples.groups)
        far &= (sizes[group] < _FEWEST_OF_A_VARIANT) & ~samples.reviewed
        if far.any():
            state, peaks, _ = solved(samples.groups, ~far)
        return state, dataset.exclusions.without(samples, far, "training", "outlier"), peaks

    def learn_defects(
        self, state: State, good: Samples, defective: Samples, peaks: list[Peaks]
    ) -> tuple[State, Scored, Scored]:
        """`peaks` are of the good and then of the defective. Each is scored without its group."""
        groups = np.r_[good.groups, 1 + good.groups.max() + defective.groups]
        if defective or state["defects"]:
            weight, earlier = self.constants.defect_weight, state["defects"]
            regression, peaks = known_defects.learn(peaks, len(good), groups, weight, earlier)
            state = state | {"defects": regression}
        of_good, of_defective = peaks[: len(good)], peaks[len(good) :]
        return state, self.scored(good, of_good), self.scored(defective, of_defective)

    def _by_product(self, samples: Samples, tokens: Images) -> list[Encoded]:
        """A picture whose folder names no product is of the nearest one."""
        if not (self.products and samples):
            return [(samples, tokens)] * max(1, len(self.products))
        names = np.full(len(samples), "") if samples.products is None else samples.products
        if "points" not in self.looks.all():
            wholes = (self._wholes(tokens.select(names == name)) for name in self.products)
            looks = [{"points": x[limit(len(x), _LOOKS)]} for x in wholes]
            self.looks.put(**_stacked(looks))
        nearest = np.concatenate([self._product_of(x[None]) for x in self._wholes(tokens)])
        names = np.where(names == "", np.array(self.products)[nearest], names)
        return [(samples.select(names == n), tokens.select(names == n)) for n in self.products]

    def fit(self, fitting: Fitting) -> tuple[Samples, Scored]:
        """Every good picture both trains and, left out with its group, calibrates."""
        dataset, states, products, held = fitting.dataset, [], [], []
        samples = dataset.train + dataset.holdout
        sets = {"training": samples, "validation": dataset.ordinary, "defects": dataset.defects}
        sets = {label: each.in_order_of_content() for label, each in sets.items()}
        parts = [
            self._by_product(each, fitting.encode(each, label)) for label, each in sets.items()
        ]
        for number, (training, validation, defects) in enumerate(zip(*parts, strict=True)):
            state, learnt, peaks = self.learn_good(training[0], training[1], fitting)
            peaks += self.new_peaks(state, *validation) + self.new_peaks(state, *defects)
            state, good, bad = self.learn_defects(state, learnt + validation[0], defects[0], peaks)
            own, more = map(good.select, np.split(np.arange(len(good.samples)), [len(learnt)]))
            more = more.without_outliers(dataset.exclusions, "validation", self.outlier_deviations)
            calibrating = own.fair().calibration_set() + more.calibration_set()
            products.append(Product(calibrating, bad.calibration_set()))
            of_product = {PRODUCT: np.full(len(learnt), number)} if self.products else {}
            held.append(Scored(learnt, own.head, own.extra | of_product))
            states.append(state)
        self._store(states)
        fitting.verdict.fit_products(products)  # type: ignore[attr-defined]
        left_out = sum(held[1:], held[0])
        wholes = np.concatenate([self._wholes(tokens) for _, tokens in parts[0]])
        kept = np.isin(np.concatenate([each.names for each, _ in parts[0]]), left_out.samples.names)
        bank_size = fitting.config.posthoc.bank_size
        with fitting.detectors.fitting(left_out.samples.labels, bank_size) as add:
            add(slice(kept.sum()), _raw(wholes[kept], left_out.head.raw_evidence))
        return left_out.samples, left_out

    def recalibrate(
        self, verdict: Any, held: Scored, encoded: Images, strays: Encoded, batch_size: int
    ) -> None:
        """The strays are known defects. A product with too few good pictures stays as it was."""
        states, products = self._states(), list[Product | None]()
        masked = with_true_masks(strays[0], "learnt without masks")
        parts = self._by_product(held.samples, encoded), self._by_product(masked, strays[1])
        for number, (good, bad) in enumerate(zip(*parts, strict=True)):
            if len(set(good[0].groups)) < FEWEST_GROUPS:
                products.append(None)
                continue
            peaks = self.new_peaks(states[number], *good) + self.new_peaks(states[number], *bad)
            states[number], *scored = self.learn_defects(states[number], good[0], bad[0], peaks)
            products.append(Product(*(each.calibration_set() for each in scored)))
        self._store(states)
        verdict.fit_products(products)
