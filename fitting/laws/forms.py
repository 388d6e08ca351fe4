"""Scaling laws: the built-in forms, and the wrapper for a user's own.

The solver sees a law through a vector `x`. Sizes reach it as logarithms, beside the logarithms of
the pivot: the size and the amount of data at which a built-in law's amplitudes are measured.
"""

import inspect
import os
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fitting.stats.arrays import Array, Floats
from fitting.tables.runs import UNIQUE_TOKENS, Variables
from foretrain.io.errors import InputError, suggest
from foretrain.io.numbers import as_number, parse_number


class Coefficients(Mapping[str, float]):
    """A fitted law's numbers, as `law.alpha` or `law["alpha"]`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {name: float(value) for name, value in values.items()}

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(f"The law has no coefficient {name!r}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Coefficients({', '.join(f'{name}={value!r}' for name, value in self.items())})"


class Law:
    """A law of your own: a JAX function and a range for each of its coefficients.

        def coupled(params, tokens, A, B, E, alpha, beta, k):
            return E + (A / params**alpha + B / tokens**beta) ** k

        law = Law(coupled, A=(1, 1e9), B=(1, 1e9), E=(0, 5), alpha=(0, 2), beta=(0, 2), k=(0.1, 2))

    The function returns the loss and must broadcast. An argument `unique_tokens`, and any after a
    `*` that has no range, is a variable: it receives the table's column of that name. The ranges
    are bounds, and starts are drawn from them. A positive range of a factor 100 or more is searched
    on a logarithmic scale.
    """

    def __init__(self, function: Callable[..., Array], /, **ranges: tuple[float, float]) -> None:
        self.name = self.formula = getattr(function, "__name__", "custom")
        arguments = inspect.signature(function).parameters
        self.variables = tuple(
            name
            for name, each in arguments.items()
            if name == UNIQUE_TOKENS or (each.kind == each.KEYWORD_ONLY and name not in ranges)
        )
        wanted = [name for name in list(arguments)[2:] if name not in self.variables]
        if not wanted or set(wanted) != set(ranges):
            raise InputError(
                f"The law {self.name} has the coefficients ({', '.join(wanted)}) after params and "
                f"tokens, and ranges for ({', '.join(ranges)}). Give one range for each."
            )
        for name, limits in ranges.items():
            if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
                raise InputError(f"The range of {name} is {limits}. Give finite (low, high).")
        self._function = function
        self.ranges = {name: ranges[name] for name in wanted}
        self._logarithmic = {name for name, (low, high) in ranges.items() if 0 < 100 * low <= high}

    @property
    def uses_unique_tokens(self) -> bool:
        return UNIQUE_TOKENS in self.variables

    def loss(
        self,
        x: Array,
        pivot: Array,
        size: Array,
        data: Array,
        unique: Array = None,
        variables: Array = (),
    ) -> Array:
        """The loss at the logarithms `size` and `data`. `x[i]` broadcasts with them.

        `variables` are the values of the law's own, in order. Or `unique` is ln(unique tokens).
        """
        if unique is not None and self.uses_unique_tokens:
            variables = [x.__array_namespace__().exp(unique)]
        return self._loss(x, pivot, size, data, dict(zip(self.variables, variables, strict=True)))

    def _loss(self, x: Array, pivot: Array, size: Array, data: Array, given: Variables) -> Array:
        import jax  # The user's function may call it.

        xp, values = x.__array_namespace__(), self._from_solver(x)
        with jax.enable_x64(True):
            return xp.asarray(self._function(xp.exp(size), xp.exp(data), **values, **given))

    def residuals(self, x: Array, log_loss: Array, **inputs: Array) -> Array:
        return x.__array_namespace__().log(self.loss(x, **inputs)) - log_loss

    def values(self, x: Floats, pivot: Floats) -> dict[str, Floats]:
        """The coefficients by name."""
        return self._from_solver(x)

    def derived(self, x: Floats, pivot: Floats) -> dict[str, Floats]:
        """What follows from the coefficients and is worth reporting beside them."""
        return {}

    def solver_pivot(self, centre: Floats, pins: Mapping[str, float]) -> Floats:
        return centre

    def pins(self, pins: Mapping[str, float]) -> dict[str, float]:
        """Checks the coefficients that the user wants held."""
        for name, value in pins.items():
            if name not in self.ranges:
                raise InputError(
                    f"The law {self.name} has no {name!r} to pin. {suggest(name, self.ranges)}"
                )
            low, high = self.ranges[name]
            if not low <= value <= high:
                raise InputError(f"{name} cannot be {value:g}. Pin it from {low:g} to {high:g}.")
        return dict(pins)

    def bounds(self, pins: Mapping[str, float]) -> tuple[Floats, Floats]:
        limits = [(pins[name],) * 2 if name in pins else ends for name, ends in self.ranges.items()]
        lower, upper = np.array(
            [
                np.log(ends) if name in self._logarithmic else ends
                for name, ends in zip(self.ranges, limits, strict=True)
            ],
            dtype=np.float64,
        ).T
        return lower, upper

    def starts(
        self, typical_loss: float, centre: Floats, pins: Mapping[str, float], variables: Array = ()
    ) -> Floats:
        """(starts, coefficients), the same on every call. `variables` are typical values too."""
        lower, upper = self.bounds(pins)
        drawn = np.random.default_rng(0).uniform(lower, upper, (2048, len(lower)))
        with np.errstate(all="ignore"):
            at_centre = self.loss(
                drawn.T,
                centre,
                centre[0],
                centre[1],
                None if len(variables) else centre[1],
                variables,
            )
            miss = np.abs(np.log(at_centre / typical_loss))
        return drawn[np.argsort(np.broadcast_to(miss, len(drawn)))[:48]]

    def _from_solver(self, x: Array) -> dict[str, Array]:
        xp = x.__array_namespace__()
        return {
            name: xp.exp(x[i]) if name in self._logarithmic else x[i]
            for i, name in enumerate(self.ranges)
        }


class _Additive(Law):
    """E + A / N^alpha + B / D^beta. The solver holds the amplitudes at the pivot, as logarithms.

    That leaves them nearly independent of the exponents. E is not a logarithm, because it could
    never come back from zero.
    """

    def __init__(self, name: str, formula: str, *, tied: bool = False, repeats: bool = False):
        self.name, self.formula, self.variables = name, formula, (UNIQUE_TOKENS,) * repeats
        self._tied = tied
        self.ranges = {"A": (1e-30, 1e30), "B": (1e-30, 1e30), "E": (0, np.inf), "alpha": (0, 3)}
        if not tied:
            self.ranges["beta"] = (0, 3)
        if repeats:
            # The best size for the unique data is undefined at an exponent of zero.
            self.ranges |= {"alpha": (0.01, 3), "beta": (0.01, 3)}
            self.ranges |= {"R_D": (0.01, 1e4), "R_N": (0.01, 1e4)}
        self._logarithmic = {"A", "B", "R_D", "R_N"}

    def _loss(self, x: Array, pivot: Array, size: Array, data: Array, given: Variables) -> Array:
        xp = x.__array_namespace__()
        a, b, floor, alpha, beta = x[0], x[1], x[2], x[3], x[3 if self._tied else 4]
        size, data = size - pivot[0], data - pivot[1]
        if self.uses_unique_tokens:

            def effective(total: Array, fresh: Array, log_patience: Array) -> Array:
                patience = xp.exp(log_patience)
                repeats = xp.expm1(xp.minimum(total - fresh, 100))
                return fresh + xp.log1p(-patience * xp.expm1(-repeats / patience))

            unique = xp.minimum(xp.log(given[UNIQUE_TOKENS]) - pivot[1], data)
            best_size = (a - b + xp.log(alpha / beta) + beta * unique) / alpha
            size = effective(size, xp.minimum(size, best_size), x[6])
            data = effective(data, unique, x[5])
        return floor + xp.exp(a - alpha * size) + xp.exp(b - beta * data)

    def values(self, x: Floats, pivot: Floats) -> dict[str, Floats]:
        values = self._from_solver(x)
        values.setdefault("beta", values["alpha"])
        values["A"] = values["A"] * np.exp(values["alpha"] * pivot[0])
        values["B"] = values["B"] * np.exp(values["beta"] * pivot[1])
        return values

    def derived(self, x: Floats, pivot: Floats) -> dict[str, Floats]:
        alpha, beta = x[3], x[3 if self._tied else 4]
        share = np.divide(beta, alpha + beta, out=np.full_like(beta, 0.5), where=alpha + beta > 0)
        return {
            "A_at_pivot": np.exp(x[0] - alpha * pivot[0]),
            "B_at_pivot": np.exp(x[1] - beta * pivot[1]),
            "params_exponent": share,
            "tokens_exponent": 1 - share,
        }

    def solver_pivot(self, centre: Floats, pins: Mapping[str, float]) -> Floats:
        # At a pivot of 1, the amplitude is A or B itself, which bounds can then hold.
        return np.where(["A" in pins, "B" in pins], 0.0, centre)

    def pins(self, pins: Mapping[str, float]) -> dict[str, float]:
        pins = dict(pins)
        if self._tied and "beta" in pins:
            beta = pins.pop("beta")
            if pins.setdefault("alpha", beta) != beta:
                raise InputError("The tied law has one exponent. Pin alpha or beta, not both.")
        return super().pins(pins)

    def starts(
        self, typical_loss: float, centre: Floats, pins: Mapping[str, float], variables: Array = ()
    ) -> Floats:
        """Splits the typical loss among the three terms in several ways, the plainest first."""
        count = 48 if self.uses_unique_tokens else 16
        random = np.random.default_rng(0)
        terms = typical_loss * random.dirichlet([1.5, 1.5, 1.5], count)
        exponents = np.exp(random.uniform(np.log(0.05), np.log(0.9), (count, 2)))
        terms[0], exponents[0] = typical_loss * np.array([0.25, 0.25, 0.5]), 0.3
        for i, name in enumerate("AB"):
            if name in pins and centre[i] > 0:
                exponents[:, i] = np.log(pins[name] / terms[:, i]) / centre[i]
        if self._tied:
            exponents = exponents[:, 1:] if "B" in pins else exponents[:, :1]
        patience = random.uniform(0, 4, (count, 2 * self.uses_unique_tokens))
        starts = np.column_stack([np.log(terms[:, :2]), terms[:, 2], exponents, patience])
        return np.clip(starts, *self.bounds(pins))


LAWS: dict[str, Law] = {
    law.name: law
    for law in (
        _Additive("chinchilla", "L = E + A / N^alpha + B / D^beta"),
        _Additive("tied", "L = E + A / N^alpha + B / D^alpha", tied=True),
        _Additive(
            "data-constrained",
            "L = E + A / N'^alpha + B / D'^beta, where N' and D' discount repetition",
            repeats=True,
        ),
    )
}


def find_law(law: str | os.PathLike[str] | Law) -> Law:
    """By its name, or from a Python file that the user names."""
    if isinstance(law, Law):
        return law
    if not isinstance(law, str | os.PathLike):
        raise InputError("Wrap your function as fitting.Law(function, name=(low, high), …).")
    if (name := os.fspath(law)).endswith(".py"):
        return _run_file(name)
    if name.lower() not in LAWS:
        raise InputError(f"There is no law {name!r}. {suggest(name, LAWS)}")
    return LAWS[name.lower()]


def _run_file(path: str) -> Law:
    try:
        law = runpy.run_path(path).get("law")
    except OSError as error:
        raise InputError(f"Cannot run {path}: {error}. Check the path.") from error
    except Exception as error:
        raise InputError(f"{path} failed with {error!r}. Correct it.") from error
    if not isinstance(law, Law):
        raise InputError(f"{path} defines no law. Add: law = fitting.Law(function, A=(1, 1e6), …).")
    return law


def read_pins(given: Mapping[str, float | str] | str | Sequence[str]) -> dict[str, float]:
    """From a mapping, or from texts such as "E=0"."""
    if isinstance(given, Mapping):
        return {name: as_number(value, f"--pin {name}") for name, value in given.items()}
    pins = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or name in pins:
            raise InputError(f"--pin {text}: give each coefficient once, like --pin E=1.7.")
        pins[name] = parse_number(value, f"--pin {name}")
    return pins
