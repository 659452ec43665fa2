"""Tables and plots over several runs, beside the paper's own figures.

Runs that differ only in their seed are averaged.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from turing_jax.config import NEUTRAL, RECIPES, Config, flatten, load_config
from turing_jax.data.ood import GENERATED
from turing_jax.errors import TuringError, suggestion, warn
from turing_jax.report.plots import drawable, literal, panel
from turing_jax.report.summary import in_order, openood_means
from turing_jax.report.tables import FIGURES, OF_THE_MODEL, Best, Table
from turing_jax.runtime.storage import packaged_table

# Settings that may differ from the recipe without leaving the paper's setting.
_FREE = (
    "seed model.backbone model.dtype data.name data.ood data.shifts data.split_seed "
    "data.imbalance duq.penalty posthoc. eval."
).split()

_METHODS = ("turing", "dnn", "ensemble", "sngp", "duq")
_MAIN = ("data.name", "model.backbone")
# These mean the same for every method, so a difference in one is named across methods too.
_COMMON = (
    *("data.", "eval.", "images", "scored_epoch", "train.epochs"),
    *("model.width", "model.stem", "model.pretrained", "model.freeze"),
)
_TEST_SET = (
    *("data.name", "images", "data.classes", "data.test_limit", "data.image_size"),
    *("data.imbalance", "data.removal"),
)


def published(config: Config) -> dict[tuple[str, str], float]:
    """Return the paper's figures by score and column; none where the recipe is another."""
    if config.method not in RECIPES or config.data.imbalance not in (0, 1):
        return {}
    # Flips would swap the organs' left and right, so our runs of Table 3 go without.
    free = (*_FREE, *NEUTRAL, *(["data.flip"] if config.data.name.startswith("organ") else []))
    recipe: dict[str, Any] = flatten(load_config(RECIPES[config.method]))
    if any(config[name] != value for name, value in recipe.items() if not name.startswith(free)):
        return {}
    data = config.data.name + " imbalanced" * bool(config.data.imbalance)
    setting = (data, config.model.backbone, config.method)
    return {
        (row["score"], row["column"]): float(row["value"])
        for row in packaged_table(__package__, "published.csv")
        if (row["data"], row["backbone"], row["method"]) == setting
    }


@dataclass(frozen=True)
class Run:
    config: Config
    settings: dict[str, Any]  # those that tell one experiment from another
    metrics: dict[str, Any]
    run_time: float | None = None  # relative to the plain network
    data_digest: str = ""
    code_digest: str = ""


class Cell(NamedTuple):
    model: str
    score: str
    column: str
    mean: float
    std: float  # NaN for a single seed
    seeds: int
    paper: float | None
    figure: str  # a key of FIGURES, or "classification" for the model's own
    best: bool = False


def _values(run: Run, score: str, wanted: Sequence[str]) -> dict[tuple[str, str], float]:
    """By figure and column."""
    metrics = run.metrics
    own: dict[str, Any] = metrics | {"run time": run.run_time}
    values = {("classification", name): own[name] for name in OF_THE_MODEL if own[name] is not None}
    sets = {
        **metrics["ood"],
        **openood_means(metrics),
        **{f"errors with {name}": s for name, s in metrics["joined_misclassification"].items()},
        "own errors": metrics["misclassification"],
    }
    return values | {
        (figure, name): scores[score][FIGURES[figure].key]
        for figure in wanted
        for name, scores in sets.items()
        if FIGURES[figure].key in scores.get(score, ())
    }


def _labels(groups: list[list[Run]]) -> list[str]:
    """Name a group by its method, and by whatever else is needed to tell it from the others."""
    firsts = [group[0].settings for group in groups]
    labels = []
    for own in firsts:
        words = [str(own[name]) for name in _MAIN if any(o[name] != own[name] for o in firsts)]
        same_data = [o for o in firsts if o["data.name"] == own["data.name"]]
        peers = [o for o in firsts if all(o[name] == own[name] for name in (*_MAIN, "method"))]
        others = [
            f"{name}={value}"
            for name, value in own.items()
            if any(o.get(name) != value for o in (same_data if name.startswith(_COMMON) else peers))
        ]
        labels.append(" ".join([*words, own["method"], *others]))
    return labels


def _apart_by_code(runs: list[Run]) -> list[Run]:
    codes = defaultdict(set)
    for run in runs:
        codes[tuple(run.settings.items())].add(run.code_digest)
    if any(len(each) > 1 for each in codes.values()):
        warn(
            "runs of the same settings were scored by different code, and are not averaged; "
            "repeat their commands, which trains nothing"
        )
    return [
        replace(run, settings=run.settings | {"code": run.code_digest[:8] or "unrecorded"})
        if len(codes[tuple(run.settings.items())]) > 1
        else run
        for run in runs
    ]


def _grouped(runs: list[Run]) -> list[list[Run]]:
    by_settings: dict[Any, dict[Any, Run]] = defaultdict(dict)
    for run in _apart_by_code(runs):
        seeds = run.config.seed, run.config.data.split_seed
        twin = by_settings.get(tuple(run.settings.items()), {}).get(seeds)
        if twin and twin.data_digest != run.data_digest:
            run = replace(run, settings=run.settings | {"images": run.data_digest[:8]})
        elif twin:
            warn("two runs have the same settings and seed, and count once")
        by_settings[tuple(run.settings.items())][seeds] = run

    def place(group: list[Run]) -> tuple[Any, ...]:
        config = group[0].config
        rank = (*_METHODS, config.method).index(config.method)
        return config.data.name, len(config.model.backbone), config.model.backbone, rank

    return sorted((list(group.values()) for group in by_settings.values()), key=place)


def _chosen_scores(runs: list[Run], wanted: Sequence[str]) -> set[str]:
    there = in_order({name for run in runs for name in run.metrics["misclassification"]})
    exits = {name for name in there if name.removeprefix("exit").isdigit()}
    for name in wanted:
        if name not in (*there, "exits", "all"):
            hint = suggestion(name, there) or f"; they have {', '.join(there)}"
            raise TuringError(f"none of these runs has the score {name}{hint}")
    sets = {"exits": exits, "all": set(there)}
    return {each for name in wanted for each in sets.get(name, [name])} or set(there) - exits


def _marked(rivals: list[Cell]) -> list[Cell]:
    """Those of one column that lead, as printed. One row alone leads nothing."""
    first = rivals[0]
    of_the_model = first.figure == "classification"
    higher = OF_THE_MODEL[first.column] if of_the_model else FIGURES[first.figure].higher_is_better
    if len({(cell.model, of_the_model or cell.score) for cell in rivals}) < 2:
        return []
    best = (max if higher else min)(round(cell.mean, 3) for cell in rivals)
    return [cell for cell in rivals if round(cell.mean, 3) == best]


def cells(
    runs: list[Run], measures: Sequence[str] = ("auroc",), scores: Sequence[str] = ()
) -> list[Cell]:
    """Without `scores`, all but single exits'. Only rows of one test set vie for the best."""
    groups, chosen = _grouped(runs), _chosen_scores(runs, scores)
    result, contests = [], defaultdict(list)
    for label, group in zip(_labels(groups), groups, strict=True):
        paper, settings = published(group[0].config), group[0].settings
        own = in_order({name for run in group for name in run.metrics["misclassification"]})
        # A model that has none of the chosen scores still has its accuracy.
        for score in [name for name in own if name in chosen] or [""]:
            samples = defaultdict(list)
            for run in group:
                for place, value in _values(run, score, measures).items():
                    samples[place].append(value)
            for (figure, column), values in samples.items():
                std = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
                in_the_paper = figure in ("auroc", "classification")
                theirs = paper.get((score, column)) if in_the_paper else None
                mean = float(np.mean(values))
                result.append(Cell(label, score, column, mean, std, len(values), theirs, figure))
                shifts = ("data.shifts", "eval.shift_images") if GENERATED in column else ()
                tested_on = (settings[name] for name in (*_TEST_SET, *shifts))
                contests[figure, column, *tested_on].append(result[-1])
    winners = {id(cell) for rivals in contests.values() for cell in _marked(rivals)}
    return [cell._replace(best=id(cell) in winners) for cell in result]


def _text(cell: Cell | None, seeds: int) -> str:
    if cell is None:
        return "-"
    text = f"{cell.mean:.3f}" + (f" ± {cell.std:.3f}" if cell.seeds > 1 else "")
    text += f" (n={cell.seeds})" if cell.seeds != seeds else ""
    text += f" (paper {cell.paper:.3f})" if cell.paper else ""
    return Best(text) if cell.best else text


def _table(chosen: list[Cell], keys: tuple[str, ...]) -> Table:
    rows: dict[tuple[str, ...], dict[str, Cell]] = defaultdict(dict)
    for cell in chosen:
        row = rows[tuple(getattr(cell, key) for key in keys)]
        if cell.column not in row or cell.paper:
            row[cell.column] = cell
    columns = list(dict.fromkeys(cell.column for cell in chosen))
    table = [[*keys, "seeds", *columns]]
    for names, row in rows.items():
        seeds = max(cell.seeds for cell in row.values())
        table.append([*names, str(seeds), *(_text(row.get(column), seeds) for column in columns)])
    return table


def tables(all_cells: list[Cell]) -> dict[str, Table]:
    """By title: the classification, and one for each figure."""
    found = {}
    for figure in dict.fromkeys(cell.figure for cell in all_cells):
        chosen = [cell for cell in all_cells if cell.figure == figure]
        if figure in FIGURES:
            found[FIGURES[figure].title] = _table(chosen, ("model", "score"))
        else:
            found["Classification"] = _table(chosen, ("model",))
    return found


def long_form(all_cells: list[Cell]) -> list[list[Any]]:
    """One number a cell, for a spreadsheet."""
    return [
        list(Cell._fields),
        *([*c[:4], c.std if c.seeds > 1 else None, *c[5:]] for c in all_cells),
    ]


def _bars(title: str, unit: str, named: dict[str, Cell]) -> Figure:
    figure, axes = panel(drawable(title), unit, "")
    figure.set_size_inches(5 + 0.08 * max(map(len, named)), 1.3 + 0.22 * len(named))
    means, stds = zip(*((c.mean, np.nan_to_num(c.std)) for c in named.values()), strict=True)
    axes.errorbar(means, range(len(named)), xerr=stds, fmt="o", label="ours")
    if papers := [(c.paper, row) for row, c in enumerate(named.values()) if c.paper]:
        axes.scatter(*zip(*papers, strict=True), marker="x", color="black", label="paper")
        axes.legend()
    axes.set_yticks(range(len(named)), [literal(drawable(name)) for name in named])
    axes.grid(alpha=0.3)
    axes.invert_yaxis()
    return figure


def bar_plots(cells: list[Cell]) -> dict[str, Figure]:
    """A plot of the accuracy, and one of each figure for each set, by the name of its file."""
    accuracies: dict[str, Cell] = {}
    detections: dict[tuple[str, str], dict[str, Cell]] = defaultdict(dict)
    for cell in cells:
        if cell.figure in FIGURES:
            detections[cell.figure, cell.column][f"{cell.model}: {cell.score}"] = cell
        elif cell.column == "accuracy" and (cell.model not in accuracies or cell.paper):
            accuracies[cell.model] = cell
    plots = {"accuracy": _bars("accuracy", "accuracy", accuracies)}
    for (figure, column), named in detections.items():
        name = column if figure == "auroc" else f"{column} {figure}"
        plots[name] = _bars(column, FIGURES[figure].title, named)
    return plots
