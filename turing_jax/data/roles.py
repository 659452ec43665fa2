"""What a folder's name, or a cell of a table, says of the split that it stands for."""

import functools
import re
from typing import NamedTuple

SPLITS = ("train", "val", "test")
# Where several folders could play a role, the earlier word wins.
_WORDS = {
    "train": ("training", "train"),
    "val": ("validation", "valid", "val", "validate", "dev"),
    "test": ("testing", "test", "evaluation", "eval"),
    "unused": ("pred", "predict", "prediction", "unlabeled", "unlabelled", "groundtruth"),
}
_FILLER = "(?:set|split|data|dataset|images?|imgs?|seg)*"


EXACT, WITH_FILLER, LOOSE = range(3)  # as `train` is; `Train Set` and `seg_train`; `cats_train`


class Suggestion(NamedTuple):
    """The better one sorts first."""

    match: int
    rank: int  # of its word
    role: str


@functools.lru_cache(2**16)
def suggested_by(name: str, loosely: bool = False) -> Suggestion | None:
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    for role, stems in _WORDS.items():
        for rank, stem in enumerate(stems):
            if re.fullmatch(_FILLER + stem + _FILLER, re.sub(r"[\W\d_]", "", name.lower())):
                return Suggestion(EXACT if name.lower() == stem else WITH_FILLER, rank, role)
            if loosely and stem in words:
                return Suggestion(LOOSE, 0, role)
    return None


def role_of(name: str, loosely: bool = False) -> str:
    """The role that a name suggests, or "". `test_tube` suggests one only `loosely`."""
    suggestion = suggested_by(name, loosely)
    return suggestion.role if suggestion else ""
