"""CSV in which users' text stays text when a spreadsheet opens it."""

import csv
import io
import re
from typing import Any


def spreadsheet_text(text: str) -> str:
    """An apostrophe stops a spreadsheet from running text as a formula.

    One that splits at semicolons or tabs starts a new cell there, and ignores our quotes.
    """
    text = re.sub(r"""([;\t])(?=[\s"]*[=+@-])""", r"\1'", text)
    starts = text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
    return f"'{text}" if starts else text


def as_typed(cell: str) -> str:
    """Without the apostrophes that keep a spreadsheet from running text as a formula."""
    return re.sub(r"""(^|[;\t])'(?=[\s"]*[=+@-]|[\t\r])""", r"\1", cell)


def as_csv(table: list[list[Any]]) -> str:
    def line(row: list[str | float]) -> str:
        # The writer quotes a carriage return only if its own line ending has one.
        file = io.StringIO()
        csv.writer(file).writerow(spreadsheet_text(c) if isinstance(c, str) else c for c in row)
        return file.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, table))
