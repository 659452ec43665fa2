"""How pictures are read and split, by version. A model and a run keep the version they began with.

To change what a file decodes to, or where it falls in a split, add a field and a version.
"""

from typing import NamedTuple


class Rules(NamedTuple):
    true_colours: bool = False  # profiles, gamma and deep TIFFs are applied
    sized_decoding: bool = False  # large JPEGs shrink as they decode; 16-bit pictures get a range
    loose_layouts: bool = False  # splits of any name, files of any ending, val/ without labels
    published_moments: bool = False  # pretrained weights get their own normalisation
    copies: bool = False  # copies and named groups are never split
    apart: bool = False  # so are augmented ones; contradictions and overlap are set aside
    proportions: bool = False  # pictures are padded, not stretched
    as_shown: bool = False  # DICOM, profiles, deep colour and white drawings, as viewers show them
    exported_sets: bool = False  # a folder's tables, masks and frames; one spelling for a class
    own_moments: bool = False  # the normalisation is read from beside the weights
    seeded_limit: bool = False  # the subset of data.train_limit follows the split's seed
    cells: bool = False  # copies are sought in any number of pictures, and not among all pairs


# Formats 1 and 2 recognise their images by version 1, and read them by version 2.
RULES = {1: Rules(), 2: Rules(true_colours=True)}
RULES[3] = Rules(True, True, True, True, True)
RULES[7] = Rules(*[True] * len(Rules._fields))
RULES[5] = RULES[6] = RULES[7]._replace(cells=False)
RULES[4] = RULES[5]._replace(seeded_limit=False)
LATEST = max(RULES)
