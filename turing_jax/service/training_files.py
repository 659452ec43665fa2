"""Where a run's training pictures are, and which of their labels it doubts."""

from pathlib import Path
from typing import NamedTuple

from turing_jax.data.discovery.reviews import as_typed
from turing_jax.data.discovery.tables import rows_of
from turing_jax.deploy.model import Model
from turing_jax.errors import TuringError
from turing_jax.experiment.run_folder import RunFolder
from turing_jax.runtime.storage import local_path, read_json


class Doubt(NamedTuple):
    label: str
    prediction: str  # had it not been trained on; "" if it was set aside
    reason: str


def run_of(model: Model) -> RunFolder | None:
    """None for a copy of `model/`, and for one that its run has since replaced."""
    if not (model.home and (run := RunFolder(model.home.parent)).names.is_file()):
        return None
    return run if read_json(run.names).get("model") == model.id else None


def training_root(model: Model) -> Path | None:
    """Where the names start. If the pictures have moved, the source as it was named is tried."""
    if not (run := run_of(model)):
        return None
    source = local_path(run.stored()["data"]["name"])
    places = read_json(run.names).get("root"), source.parent if source.is_file() else source
    return next((Path(each) for each in places if each and Path(each).is_dir()), None)


def doubtful_labels(model: Model) -> dict[str, Doubt]:
    """By their files, the most doubtful first."""
    run, root = run_of(model), training_root(model)
    if not (run and root):
        raise TuringError(
            "give the pictures to review. Without them, --model must be a run's own folder, whose "
            "training pictures are where they were"
        )
    table = [cells for _, cells in rows_of(run.doubtful, ",")] if run.doubtful.is_file() else []
    rows = [dict(zip(table[0], map(as_typed, cells), strict=False)) for cells in table[1:]]
    if not rows:
        raise TuringError(f"{run.path} doubts none of its labels; give the pictures to review")
    return {str(root / row["path"]): Doubt(*map(row.__getitem__, Doubt._fields)) for row in rows}
