"""Opens a user's text file in the encoding that they name."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import IO

from foretrain.io.errors import InputError
from foretrain.io.paths import PathLike, as_path, reading

UTF8 = "utf-8"


@contextlib.contextmanager
def open_text(path: PathLike, encoding: str | None) -> Iterator[IO[str]]:
    """Any line ending comes as a line feed, and a byte-order mark is passed over."""
    try:
        codec = codecs.lookup(encoding or UTF8).name
        "".encode(codec)  # Some codecs, such as hex, are not for text.
    except (LookupError, ValueError):
        raise InputError(
            f"There is no --encoding {encoding!r}. Give one such as cp1252 or utf-16."
        ) from None
    try:
        with (
            reading(path),
            as_path(path).open("rb") as file,
            io.TextIOWrapper(file, "utf-8-sig" if codec == UTF8 else codec) as text,
        ):
            yield text
    except UnicodeError as error:
        # Without an `encoding`, the caller has no such option, and none is named.
        option = ", or name its encoding, such as Excel's --encoding cp1252 or --encoding utf-16"
        raise InputError(
            f"{path} is not {(encoding or UTF8).upper()} text. "
            f"Save it again as UTF-8{option if encoding else ''}."
        ) from error
