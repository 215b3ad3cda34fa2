"""vLLM's `prompt_embeds`: a matrix saved by `torch.save`, in base64."""

import io
import zipfile
from collections.abc import Iterator, Sequence

import pybase64
import torch

from draftline.gateway.errors import ApiError

_ARCHIVE_OVERHEAD = 2**16
_ZIP_MAGIC = b"PK\x03\x04"


def read_embeds(texts: Sequence[str], max_bytes: int) -> Iterator[torch.Tensor]:
    """`max_bytes` bounds them together."""
    room = max_bytes
    for text in texts:
        rows = _load(_archive(text, room))
        _check_size(rows.nbytes, room)  # A small file can hold a huge view.
        room -= rows.nbytes
        yield rows.clone()  # Lets go of any storage beyond the view.


def warm_up() -> None:
    """`torch.load` imports more on its first call."""
    torch.set_num_threads(1)
    torch.save(torch.zeros(1, 1), file := io.BytesIO())
    list(read_embeds([pybase64.b64encode_as_string(file.getvalue())], _ARCHIVE_OVERHEAD))


def _archive(text: str, room: int) -> io.BytesIO:
    try:
        data = pybase64.b64decode(text)  # Unlike the standard library, it lets go of the GIL.
        unpacked_size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist())
    except (ValueError, zipfile.BadZipFile) as error:
        raise _refusal(f"must be base64 of a file written by torch.save ({error})") from error
    if not data.startswith(_ZIP_MAGIC):  # torch would read it in its older format, past the size check.
        raise _refusal("must be base64 of a file written by torch.save")
    _check_size(unpacked_size - _ARCHIVE_OVERHEAD, room)
    return io.BytesIO(data)


def _load(archive: io.BytesIO) -> torch.Tensor:
    try:
        rows = torch.load(archive, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise _refusal("must hold one plain tensor, but the file holds other objects or is damaged") from error
    is_dense = isinstance(rows, torch.Tensor) and rows.layout == torch.strided and not (rows.is_meta or rows.is_nested)
    if not is_dense or rows.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise _refusal("must hold one dense tensor of 16-, 32- or 64-bit floats")
    return rows.detach()


def _check_size(size: int, room: int) -> None:
    if size > room:
        raise _refusal(f"takes {size} bytes or more, but limits.max_embedding_bytes leaves {room}")


def _refusal(problem: str) -> ApiError:
    return ApiError(f"prompt_embeds {problem}", "prompt_embeds")
