import json
import shlex

import pytest
from sklearn.metrics import roc_auc_score

import turing_jax
from launch import ablation, exits, paper
from launch.experiments import Plan, jobs_of
from launch.figures import class_distributions
from tests.helpers import TINY, command, error_line
from turing_jax import experiment
from turing_jax.config import load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.heads.network import halves_of
from turing_jax.kinds import check_config
from turing_jax.report.comparison import Run, published


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("table1", 36),
        ("table2", 27),
        ("table3", 27),
        ("table4", 63),
        ("table5", 18),
        ("figure2", 60),
        ("figure5", 36),
        ("figure6", 2),
    ],
)
def test_experiments_expand_into_valid_runs(name, runs):
    jobs = jobs_of(name, Plan())
    assert len({job.name for job in jobs}) == runs
    for job in jobs:
        config = override(load_config(job.config), job.settings)
        check_config(config)
        assert bool(published(config)) == name.startswith("table")


@pytest.mark.parametrize(
    ("name", "plan", "runs", "last"),
    [
        ("table1", Plan(settings={"model.backbone": "resnet18"}), 12, "cifar10-resnet18-duq-2"),
        ("table1", Plan(settings={"seed": "7"}), 12, "cifar10-resnet152-duq-7"),
        ("table2", Plan(seeds=[4, 5], settings={"method": "dnn"}), 6, "cifar100-resnet152-dnn-5"),
        ("table1", Plan(True, duq_penalties=[0.5, 0]), 5, "cifar10-small-duq-penalty0-0"),
        (
            "table3",
            Plan(True, settings={"data.name": "organsmnist"}),
            3,
            "organsmnist-small-sngp-0",
        ),
        ("figure5", Plan(settings={"data.imbalance": "0.5"}), 6, "imbalance0.5-resnet18-all-2"),
        ("figure6", Plan(seeds=[0, 1]), 4, "spiral-full-exits-1"),
    ],
)
def test_a_users_setting_takes_the_place_of_that_axis(name, plan, runs, last):
    jobs = jobs_of(name, plan)
    configs = {str(override(load_config(job.config), job.settings)) for job in jobs}
    assert (len(jobs), len(configs), jobs[-1].name) == (runs, runs, last)


def test_the_holdout_chooses_duqs_penalty():
    def run(method, penalty, held, tested):
        config = override(load_config("cifar10"), {"method": method, "duq.penalty": penalty})
        return Run(config, {}, {"accuracy": tested, "verdict": {"calibration_accuracy": held}})

    runs = [run("duq", 0.5, 0.9, 0.9), run("duq", 0.5, 0.7, 0.9), run("duq", 0, 0.85, 0.1)]
    runs.append(run("dnn", 0.5, 0.9, 0.9))
    assert paper.with_the_better_penalty(runs) == runs[2:]


def test_figure_4_shows_what_the_appendix_describes(tmp_path):
    training, test = (axes.patches[0].get_data()[0] for axes in class_distributions([0.4]).axes)
    assert training.tolist() == [100] * 20 + [500] * 80
    assert test.tolist() == [100] * 20 + [10] * 20 + [100] * 60
    paper.collect("figure4", Plan(), [], tmp_path / "figure")
    assert (tmp_path / "figure/figure4.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_study_of_exits_measures_what_a_run_would(tmp_path):
    settings = TINY | {"data.name": "digits", "data.ood": "", "data.image_size": 0, "data.crop": 0}
    settings |= {"data.flip": False, "gp.mean_field": 3, "exits.combine_last": True}
    config = override(override(load_config("cifar10_cpu"), exits.SHORT), settings)
    accuracy, _, errors, _ = exits.measure(config, tmp_path / "study")
    experiment.run(config, tmp_path / "run")
    judged, model = halves_of(load_dataset(config).holdout)[1], turing_jax.load(tmp_path / "run")
    wrong = model.predict(judged.images[:]).class_index != judged.labels
    expected = roc_auc_score(wrong, model.scores(judged.images[:])["turing"])
    assert (accuracy, errors) == pytest.approx((1 - wrong.mean(), expected), abs=2e-3)


@pytest.mark.slow
def test_an_experiment_draws_its_figure_and_skips_what_is_finished(tmp_path):
    line = ["launch.paper", "figure6", "--small", f"--workdir={tmp_path}", f"--output={tmp_path}"]
    first, second = command(*line, "--dry-run").stdout.splitlines()
    assert command(*shlex.split(first)[2:]).returncode == 0
    result = command(*line)
    assert result.returncode == 0, result.stderr
    assert first not in result.stdout and second in result.stdout
    assert (tmp_path / "figure6-small/figure6.png").stat().st_size > 10_000


def test_the_ablation_ends_in_the_reported_score(tiny_run):
    reported = json.loads((tiny_run / "metrics.json").read_text())["ood"]["digits_unseen"]
    found = dict(zip(ablation.VARIANTS, ablation.aurocs(tiny_run)["digits_unseen"], strict=True))
    assert found["all (fused)"] == pytest.approx(reported["fused"]["auroc"], abs=1e-3)
    assert len(set(found.values())) > 4


def test_fetching_opens_the_data_and_trains_nothing(tmp_path, data):
    line = ["launch.paper", "table1", "--small", "--fetch", f"--workdir={tmp_path}/runs"]
    (data / "cifar-10-binary.tar.gz").write_bytes(b"half")
    assert "cifar-10-binary.tar.gz is damaged" in error_line(command(*line))
    assert not command(
        *line, "--set=data.name=digits", "--set=data.ood=", "--set=data.cutout=0"
    ).returncode
    assert not (tmp_path / "runs").exists()
