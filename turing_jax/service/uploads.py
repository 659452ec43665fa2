"""What a request to /predict holds: its files, and the flags of `predict`."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from turing_jax.data.images.decode import FileBytes
from turing_jax.runtime.process import share

MOST_IMAGES, _LONGEST_NAME = 256, 1000
WORKING_CALL = "send one as `curl --data-binary @one.png URL`, or several with `-F files=@one.png`"

Share = Annotated[float | None, BeforeValidator(lambda text: None if text is None else share(text))]


class Options(BaseModel):
    """A rate that is left out is the server's own."""

    model_config = ConfigDict(extra="forbid")

    false_alarm_rate: Share = Field(None, description="the share of ordinary images to flag")
    error_rate: Share = Field(None, description="add `decision`, with this share of errors")
    coverage: Share = Field(None, description="add `candidates`, right this often")
    top: int = Field(0, ge=0, description="add this many of the likeliest classes")
    explain: bool = Field(False, description="add `reason`, and the `nearest` training images")
    maps: bool = Field(False, description="for inspection: add `map` as a data URL, and `boxes`")

    @model_validator(mode="before")
    @classmethod
    def _as_flags_are_written(cls, given: dict[str, Any]) -> dict[str, Any]:
        """With hyphens, and a switch without a value."""
        named = {name.replace("-", "_"): value for name, value in given.items()}
        return named | {name: True for name in ("explain", "maps") if named.get(name) == ""}


class _FormInMemory(MultiPartParser):
    spool_max_size = max_part_size = 2**62  # no picture touches the disk; the guard bounds the body


async def files_in(request: Request) -> list[FileBytes]:
    """A body that is no form is one file, whatever type it claims."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [FileBytes(await request.body())]
    try:
        form = await _FormInMemory(request.headers, request.stream(), max_files=MOST_IMAGES).parse()
    except MultiPartException as error:
        raise HTTPException(400, f"{error.message.rstrip('.')}; {WORKING_CALL}") from error
    files = []
    for field, part in form.multi_items():
        if isinstance(part, str):
            raise HTTPException(
                400, f"the field {field[:80]!r} is no file. Flags go in the query; {WORKING_CALL}"
            )
        files.append(FileBytes(await part.read(), (part.filename or "")[-_LONGEST_NAME:]))
        await part.close()
    return files
