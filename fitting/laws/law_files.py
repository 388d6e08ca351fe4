"""A user's own law, from the Python file that they name."""

import runpy

from fitting.laws.forms import Law
from foretrain.io import InputError


def load_law(path: str) -> Law:
    """Runs the file, which must set `law` to a `fitting.Law`."""
    try:
        law = runpy.run_path(path).get("law")
    except OSError as error:
        raise InputError(f"Cannot run {path}: {error}. Check the path.") from error
    except Exception as error:
        raise InputError(f"{path} failed with {error!r}. Correct it.") from error
    if not isinstance(law, Law):
        raise InputError(f"{path} defines no law. Add: law = fitting.Law(function, A=(1, 1e6), …).")
    return law
