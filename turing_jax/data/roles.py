"""What a folder's name, or a cell of a table, says of the split that it stands for."""

import functools
import re

SPLITS = ("train", "val", "test")
# Where several folders could play a role, the earlier word wins.
_WORDS = {
    "train": ("training", "train"),
    "val": ("validation", "valid", "val", "validate", "dev"),
    "test": ("testing", "test", "evaluation", "eval"),
    "unused": ("pred", "predict", "prediction", "unlabeled", "unlabelled", "groundtruth"),
}
_FILLER = "(?:set|split|data|dataset|images?|imgs?|seg)*"


@functools.lru_cache(2**16)
def role_of(name: str, loosely: bool = False) -> tuple[str, int]:
    """Return the role that a name suggests, or "", and a rank among such names.

    `Train Set` and `seg_train` always suggest one; `cats_train` and `test_tube` only `loosely`.
    """
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    for role, stems in _WORDS.items():
        for rank, stem in enumerate(stems):
            if re.fullmatch(_FILLER + stem + _FILLER, re.sub(r"[\W\d_]", "", name.lower())):
                return role, rank + 10 * (name.lower() != stem)
            if loosely and stem in words:
                return role, 20
    return "", 0
