"""The head of solved exits, on a frozen backbone's embeddings or on a user's own."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.calibration import fused
from turing_jax.calibration.verdict import SCORE
from turing_jax.data.images import Images
from turing_jax.data.samples import Samples
from turing_jax.data.shifts import HARMLESS, RUINOUS, changed
from turing_jax.errors import TuringError
from turing_jax.grouping import firsts, group_sizes
from turing_jax.models.state import stored_as
from turing_jax.posthoc import scores
from turing_jax.posthoc.solved_exits import Embeddings, SolvedExits
from turing_jax.runtime.tables import derived, in_pieces
from turing_jax.scoring.description import Description
from turing_jax.scoring.head import DETECTORS_INPUT, RAW_OUTPUTS, Fitting, Head, Scored
from turing_jax.scoring.inference import gathered

_FEWEST_SAMPLES = 5
_PROBES, _MOST_FOR_GATES = 12, 1000  # the pictures that are changed, and those solved without them


@jax.jit
def _own_scores(logits: Any, remoteness: Any) -> dict[str, Array]:
    found = {f"exit{index + 1}": remoteness[:, index] for index in range(remoteness.shape[1])}
    for score in (scores.msp, scores.entropy, scores.energy):
        found[score.__name__] = score(jnp.asarray(logits))
    return {SCORE + name: values for name, values in found.items()}


class Solved(Head):
    """It takes each image's embeddings joined into one row."""

    array_keys = stored_as("exits")
    offers = RAW_OUTPUTS

    def __init__(
        self,
        description: Description,
        shapes: tuple[tuple[int, ...], ...],
        names: tuple[str, ...],
        normed: bool,
    ) -> None:
        """Each exit has a shape, (parts, dims), and a name. Unless `normed`, length is evidence."""
        constants, self.shapes, self.normed = description.constants, shapes, normed
        self.exits = SolvedExits(len(shapes), len(description.class_names), not normed, constants)
        first, later = constants.exit_gates
        gates = (first, *[later] * len(names))[: len(names) - 1]
        self.sources = (*["length"] * (not normed), *names[:-1], "heads")
        self.gates = gates if normed else (later, *gates)

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("msp", "entropy", "energy", *(f"exit{n + 1}" for n in range(len(self.shapes))))

    def split(self, joined: Any) -> Embeddings:
        ends = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        spans = zip(ends, ends[1:], self.shapes, strict=False)
        return [joined[:, a:b].reshape(joined.shape[0], *shape) for a, b, shape in spans]

    def _tables(self, joined: Images) -> Embeddings:
        """Like `split`, of a set that may be too large to hold."""
        return [
            derived(lambda x, at=at: self.split(x)[at], joined) for at in range(len(self.shapes))
        ]

    def _features(self, joined: Any) -> Any:
        """What the detectors read: the last exit, its parts on one scale."""
        last = self.split(joined)[-1]
        return (self.exits.directions(last) if self.normed else last).reshape(last.shape[0], -1)

    def _raw(self, joined: Any, logits: Any, remoteness: Any) -> dict[str, Any]:
        """Every exit has a variance, but only the last is solved for the classes."""
        xp = remoteness.__array_namespace__()
        return {
            "logits": logits,
            "features": self._features(joined),
            "exit_logits": logits[:, None],
            "exit_variances": -xp.expm1(-xp.exp(remoteness)),
        }

    def __call__(self, x: Array) -> dict[str, Any]:
        with jax.default_matmul_precision("highest"):
            outputs, remoteness = self.exits(self.split(x))
        given = self._raw(x, outputs.logits, remoteness)
        return {
            **outputs.named(),
            **_own_scores(outputs.logits, remoteness),
            **{DETECTORS_INPUT + name: value for name, value in given.items()},
            **given,
        }

    def _solve(self, x: Images, samples: Samples, fitting: Fitting) -> Scored:
        groups, settings = group_sizes(samples.groups)[0], fitting.config.solved
        outputs, remoteness = self.exits.fit(
            self._tables(x),
            samples.labels,
            groups,
            ridge=settings.ridge,
            exact_up_to=settings.exact_up_to,
        )
        pieces = (
            (rows, _own_scores(logits, remoteness[rows]))
            for rows, logits in in_pieces(outputs.logits)
        )
        return Scored(samples, outputs, gathered(pieces, len(samples)))

    def _gates(self, x: Images, samples: Samples, fitting: Fitting) -> np.ndarray | None:
        """Change a few pictures, and see what exits that were solved without them make of that."""
        # By their hashes, so that nearly the same ones are chosen after pictures are added.
        order = np.argsort(samples.hashes)
        order = order[~samples.picked[order]]
        probes = order[np.sort(firsts(samples.groups[order]))]
        if samples.picture(0) is None or len(probes) < 2 * _PROBES or len(self.sources) < 2:
            return None
        probes = probes[:_PROBES]
        rest = order[~np.isin(samples.groups[order], samples.groups[probes])][:_MOST_FOR_GATES]
        twin = nnx.clone(self)
        held = twin._solve(x.select(rest), samples.select(rest), fitting)
        scales, ordinary = fused.fit_scales(held.head.raw_evidence, held.samples.groups)
        changes = HARMLESS + RUINOUS
        pixels = np.concatenate([changed(samples.images[probes], *change) for change in changes])
        copies = replace(samples.select(np.tile(probes, len(changes))), images=Images(pixels))
        encoded = fitting.encode(copies, "changed copies")
        found = twin.score(copies, encoded, len(copies)).head.raw_evidence
        early = np.split(fused.standardise(scales, found)[:, :-1], len(changes))
        return fused.fit_gates(ordinary[:, :-1], early[: len(HARMLESS)], early[len(HARMLESS) :])

    def fit(self, fitting: Fitting) -> tuple[Samples, Scored]:
        """Every sample both trains and, left out with its group, calibrates."""
        dataset, config = fitting.dataset, fitting.config
        samples = dataset.train + dataset.holdout
        distinct, groups = len(firsts(samples.copies)), len(firsts(samples.groups))
        if distinct < _FEWEST_SAMPLES or groups < 2:
            raise TuringError(
                f"a false-alarm rate needs {_FEWEST_SAMPLES} or more distinct training images, in "
                f"two or more groups, and there are {distinct} in {groups}"
            )
        x = fitting.encode(samples, "training")
        far = (
            self.exits.outliers(self._tables(x), samples.labels, samples.groups) & ~samples.vouched
        )
        lost = len(set(samples.groups[far]))
        if lost:
            x, samples = x.select(~far), dataset.ledger.without(samples, far, "training", "outlier")
        gates, held = self._gates(x, samples, fitting), self._solve(x, samples, fitting)
        exits = [held.extra[f"{SCORE}exit{number + 1}"] for number in range(len(self.shapes))]
        remoteness = np.column_stack(exits)
        with fitting.detectors.fitting(samples.labels, config.posthoc.bank_size) as add:
            for rows, logits in in_pieces(held.head.logits):
                add(rows, self._raw(x[rows], logits, remoteness[rows]))
        if gates is not None:
            fitting.verdict.state.put(gates=gates)
        self.calibrate(fitting, replace(held, outliers=lost))
        return samples, held
