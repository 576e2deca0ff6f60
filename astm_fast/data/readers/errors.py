"""Every fault in a file ends as a `ValueError` that names the file."""

import csv
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from astm_fast.data.clip import NobodyError

_DAMAGE = (
    EOFError,
    RecursionError,
    OverflowError,
    csv.Error,
    pickle.PickleError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put `place`, a file or a part of one, before the message of whatever goes wrong while reading it."""
    try:
        yield
    except NobodyError as error:
        raise NobodyError(f"{place}: {error}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{place}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except OSError as error:
        raise ValueError(f"{place}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise ValueError(f"{place}: the file is damaged ({error})") from None
