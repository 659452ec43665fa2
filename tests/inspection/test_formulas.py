import tracemalloc

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score, roc_auc_score

from turing_jax.calibration.inspection import STEPS, thresholds_from
from turing_jax.calibration.verdict import Constants
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.heads import known_defects
from turing_jax.heads.coreset import Coreset, log_gaps
from turing_jax.heads.defect_maps import PixelCounts, boxes, enlarged, marked
from turing_jax.heads.encoders import Tiling

PICTURES = np.random.default_rng(0).normal(size=(12, 30, 4)).astype(np.float32)
GROUPS = np.arange(12) // 2


def variances(points, x):
    process = GaussianProcessRegressor(RBF(1.0), alpha=0.03, optimizer=None)
    return (
        process.fit(np.float64(points), np.zeros(len(points))).predict(x, return_std=True)[1] ** 2
    )


def as_variances(gaps):
    return -np.expm1(-np.exp(gaps))


def test_the_variance_is_that_of_an_exact_gp_through_the_points():
    coreset, x = Coreset.fit(PICTURES.__getitem__, GROUPS, 40, 0.03), 1.5 * PICTURES[0]
    found = log_gaps(x, coreset.points, lambda k: k @ coreset.root())
    np.testing.assert_allclose(as_variances(found), variances(coreset.points, x), atol=1e-4)
    far = log_gaps(np.float32([[30] * 4, [60] * 4]), coreset.points, lambda k: k @ coreset.root())
    assert far[0] < far[1] < np.inf


def test_no_picture_meets_the_patches_of_its_own_group():
    coreset = Coreset.fit(PICTURES.__getitem__, GROUPS, 100, 0.03)
    assert 0 < coreset.replaceable.mean() < 1
    for row, gaps in coreset.left_out(PICTURES.__getitem__, GROUPS):
        own = coreset.owners == GROUPS[row]
        points = np.r_[coreset.points[~own], coreset.replacement_points[own & coreset.replaceable]]
        others = PICTURES[GROUPS[row] != GROUPS].reshape(-1, 4).tolist()
        assert all(point in others for point in points.tolist())
        np.testing.assert_allclose(as_variances(gaps), variances(points, PICTURES[row]), atol=1e-4)


def test_a_rare_look_keeps_its_points_however_many_pictures_follow(monkeypatch):
    monkeypatch.setattr("turing_jax.heads.coreset._CANDIDATES_AT_ONCE", 300)

    def read(row):
        return np.random.default_rng(row).normal(9 * (row < 10), 1, (30, 4)).astype(np.float32)

    coreset = Coreset.fit(read, np.arange(2000), 100, 0.03)
    assert len(coreset.points) == 100 and (coreset.owners < 10).sum() > 10


@pytest.mark.parametrize(
    ("rows", "columns", "tiles"),
    [(32, 32, 1), (28, 37, 1), (51, 20, 1), (3, 5, 1), (8, 128, 3), (50, 71, 4), (33, 33, 2)],
)
def test_tiles_overlap_and_join_into_the_grid_that_they_were_cut_from(rows, columns, tiles):
    grid = np.arange(2 * rows * columns, dtype=np.float32).reshape(2, rows, columns, 1)
    tiling = Tiling.of((rows, columns), 1, 32)
    cut = tiling.cut(grid)
    assert len(cut) == 2 * tiles and cut[0].size <= 1.1 * 32**2
    np.testing.assert_array_equal(tiling.joined(cut.reshape(len(cut), -1, 1)), grid)
    for axis in (tiling.down, tiling.across):
        assert all(part.start >= 3 for part in axis.kept()[1:])
        assert all(part.stop <= axis.length - 3 for part in axis.kept()[:-1])


def test_a_map_is_enlarged_as_pillow_would_and_loses_its_margins():
    grid = PICTURES[0, :8].repeat(2, 1)
    expected = Image.fromarray(grid).resize((200, 190), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(
        enlarged(grid, (190, 200), Preprocessing((112, 112, 3))), expected, atol=1e-5
    )
    whole = enlarged(grid, (224, 224), Preprocessing((112, 112, 3)))
    np.testing.assert_allclose(
        enlarged(grid, (112, 224), Preprocessing((112, 112, 3))), whole[56:168], atol=1e-5
    )


def test_marks_and_boxes_by_hand():
    heat = np.zeros((9, 9))
    heat[1:3, 5:8], heat[7, 0] = 3, 5
    assert boxes(marked(heat, True, 2), heat).tolist() == [[0, 7, 1, 8], [5, 1, 8, 3]]
    assert boxes(marked(heat, True, 9), heat).tolist() == [[0, 7, 1, 8]]
    assert boxes(marked(heat, False, 2), heat).shape == (0, 4)


def pixel_metrics(heats, truths):
    counts = PixelCounts(np.min(heats), np.max(heats))
    for heat, truth in zip(heats, truths, strict=True):
        counts.add(heat, truth)
    return counts.metrics()


@pytest.mark.parametrize("scale", [1, 1000])
def test_aupro_by_hand(scale):
    truth = np.zeros((100, 100), bool)
    truth[:20, :20] = truth[50:52, 50:52] = True
    mixed = np.float32(truth)
    mixed[50:52, 50:52] = -1
    maps = np.float32(truth), np.ones((100, 100)), mixed
    found = [pixel_metrics([scale * each], [truth])["aupro"] for each in maps]
    assert found == pytest.approx([1, 0.15, 0.5])


def test_pixel_figures_are_scikit_learns():
    rng = np.random.default_rng(0)
    truths = rng.random((3, 40, 40)) < [[[0.0]], [[0.1]], [[0.3]]]
    heats = rng.normal(truths, 1)
    found, flat = pixel_metrics(heats, truths), (truths.ravel(), heats.ravel())
    assert found["auroc"] == pytest.approx(roc_auc_score(*flat), abs=1e-4)
    assert found["average_precision"] == pytest.approx(average_precision_score(*flat), abs=1e-3)


@pytest.mark.parametrize("count", [5, 16, 32])
def test_few_scores_give_students_prediction_limit(count):
    scores = np.random.default_rng(count).normal(size=count)
    limit = stats.t(count - 1, scores.mean(), scores.std(ddof=1) * (1 + 1 / count) ** 0.5)
    np.testing.assert_allclose(
        thresholds_from(scores), limit.isf(np.arange(1, STEPS) / STEPS), atol=1e-6
    )


def test_more_scores_pass_into_their_ranks_without_a_jump():
    scores = np.random.default_rng(0).exponential(size=99)
    found = thresholds_from(scores)
    assert [found[at - 1] for at in (100, 499, 500)] == np.sort(scores)[[-1, -4, -5]].tolist()
    assert (np.diff(found) <= 0).all() and found[0] > found[50] > scores.max()
    even = [stats.expon.ppf(np.arange(1, n + 1) / (n + 1)) for n in range(30, 90)]
    assert abs(np.diff([thresholds_from(each)[499] for each in even])).max() < 0.3


def test_known_defects_raise_a_patch_as_scikit_learns_regression_without_its_group_would():
    gaps, every = np.random.default_rng(1).normal(size=(12, 30)), np.ones(30, bool)
    peaks = [
        known_defects.Peaks.of(0, g, x, every, 20) for g, x in zip(gaps, PICTURES, strict=True)
    ]
    regression, left_out = known_defects.learn(peaks, 8, GROUPS, 2.0, {})

    def expected(row, trained):
        x = [PICTURES[at][np.argsort(-gaps[at])[: 20 if at < 8 else 5]] for at in trained]
        y = np.repeat(np.array(trained) >= 8, list(map(len, x)))
        fitted = KernelRidge(alpha=0.3, kernel="rbf", gamma=0.5).fit(np.concatenate(x), 1.0 * y)
        return gaps[row] + 2 * fitted.predict(PICTURES[row]) * (
            gaps[row] >= np.sort(gaps[row])[-20]
        )

    for row in (0, 9):
        others = np.flatnonzero(GROUPS[row] != GROUPS)
        np.testing.assert_allclose(left_out[row].of_patches, expected(row, others), atol=1e-4)
    found = known_defects.raised(regression, PICTURES[9], np.float32(gaps[[9]]), Constants())
    np.testing.assert_allclose(found[0], expected(9, range(12)), atol=1e-4)


@pytest.mark.parametrize("size", [(2, 60_000), (200_000, 8)])
def test_the_map_of_a_strip_takes_memory_in_step_with_its_pixels(size):
    grid, framing = (
        np.ones((146, 146), np.float32),
        Preprocessing((2044, 2044, 3), framing="stretch"),
    )
    enlarged(grid, (2, 2), framing)  # for the imports
    tracemalloc.start()
    heat = enlarged(grid, size, framing)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(heat, np.ones(size), rtol=1e-6)
    assert peak < 50 * heat.size
