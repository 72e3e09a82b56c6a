"""Anyone's function as a simulator."""

import importlib
import importlib.util
import random as python_random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, field_serializer

from sbi_lens.errors import InputError
from sbi_lens.inference.priors import Prior, Variable
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take, to_device
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings
from sbi_lens.runtime.simulator import failed

SUCCEEDED = "succeeded"  # a column: 1, or NaN where the function returned None
Name = Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")]
_RESERVED = ("row", "receipts", SUCCEEDED)
_MOST_FAILURES = 1000


class Function(Settings):
    """`function(parameters, rng, **options)` gives a mapping of names to numbers or arrays.

    It is called for one row, and returns None if that row fails; or, if `batched`, with arrays.
    """

    function: str | Callable[..., Any]  # FILE.py:NAME, MODULE:NAME, or the function itself
    options: dict[str, Any] = Field(default_factory=dict)
    batched: bool = False
    batch_size: int = Field(256, ge=1, le=2**20)

    @field_serializer("function", when_used="json")
    def _named(self, function: Any) -> str:
        if isinstance(function, str):  # without the folder, so that a project can move
            return Path(function).name
        return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"


class FunctionSimulator(Function):
    """Its rows hold the function's outputs, and each free parameter as `true_NAME`."""

    kind: Literal["custom"] = "custom"
    purpose: str
    parameters: dict[Name, Variable]

    @cached_property
    def example(self) -> Columns:
        """One row that did not fail."""
        return self.one_success(Random(0, "example"))

    def one_success(self, random: Random) -> Columns:
        for _ in range(_MOST_FAILURES):
            truth, (outputs, *_) = self._draw(random, 1)
            if outputs is not None and not failed(outputs).item():
                return outputs | truth
        raise InputError(f"{self._name} failed for {_MOST_FAILURES} draws from the prior in a row.")

    def population(self, values: dict[str, float], n: int, random: Random) -> Columns:
        """n rows that did not fail, all with these parameters."""
        fixed = FunctionSimulator(
            **{k: getattr(self, k) for k in Function.model_fields},
            purpose=self.purpose,
            parameters=dict(values),
        )
        parts, made = list[Columns](), 0
        while made < n:
            if len(parts) * self.batch_size > _MOST_FAILURES * (made + 1):
                raise InputError(f"{self._name} nearly always fails at {values}.")
            mocks = fixed(random)
            parts.append(take(mocks, ~failed(mocks)))
            made += n_rows(parts[-1])
        return take(concatenate(parts), slice(n))

    def __call__(self, random: Random) -> Columns:
        truth, parts = self._draw(random, self.batch_size)
        usual = {name: values for name, values in self.example.items() if name not in truth}
        layout = {name: tuple(values.shape[1:]) for name, values in usual.items()}
        for part in filter(None, parts):
            if (found := {name: tuple(v.shape[1:]) for name, v in part.items()}) != layout:
                raise InputError(
                    f"{self._name} must always give the same names and shapes, but gave {layout} "
                    f"and then {found}. Pad arrays with NaN."
                )
        blank = {name: torch.nan * values for name, values in usual.items()}
        outputs = concatenate(part or blank for part in parts)
        return to_device(
            {k: outputs[k].to(v.dtype) for k, v in usual.items()} | truth, random.device
        )

    @property
    def _name(self) -> str:
        return f"The simulator {self._named(self.function)}"

    def _draw(self, random: Random, n: int) -> tuple[Columns, list[Columns | None]]:
        # Each parameter has a stream of its own, so adding one changes no other's values.
        seeds, prior = random.numpy.integers(2**63, size=n + 1).tolist(), Prior(self.parameters)
        drawn = {
            name: free.quantile(Random(seeds[0], name).uniform(n))
            for name, free in prior.free.items()
        }
        values = prior.complete({"": torch.zeros(n, dtype=torch.float64)} | drawn)
        del values[""]  # which gave the number of rows, should nothing be drawn
        if self.batched:
            parts = [self._call({k: v.numpy().copy() for k, v in values.items()}, seeds[1], n)]
        else:
            rows = (take(values, slice(row, row + 1)) for row in range(n))
            parts = [
                self._call({name: value.item() for name, value in row.items()}, seed, None)
                for row, seed in zip(rows, seeds[1:], strict=True)
            ]
        return {f"true_{name}": values for name, values in drawn.items()}, parts

    def _call(self, parameters: dict[str, Any], seed: int, rows: int | None) -> Columns | None:
        function = _imported(self.function) if isinstance(self.function, str) else self.function
        try:
            with _global_generators_seeded(seed):
                outputs = function(dict(parameters), np.random.default_rng(seed), **self.options)
        except InputError:
            raise
        except Exception as error:
            at = "" if rows else f" at {parameters}"
            raise InputError(
                f"{self._name} raised {type(error).__name__}: {error}{at}. Mend it, or have it "
                "return None for a row that cannot be made."
            ) from error
        if outputs is None and not rows:
            return None
        if not isinstance(outputs, Mapping) or not outputs:
            raise InputError(f"{self._name} must return a dictionary of numbers or arrays.")
        columns = {name: self._column(name, values, rows) for name, values in outputs.items()}
        return columns | {SUCCEEDED: torch.ones(rows or 1)}

    def _column(self, name: Any, values: Any, rows: int | None) -> torch.Tensor:
        if not str(name).isidentifier() or name in _RESERVED or name.startswith(("true_", "_")):
            raise InputError(f"{self._name} cannot name an output {name!r}. Choose another word.")
        array = np.asarray(values.detach().cpu() if torch.is_tensor(values) else values)
        array = array if rows else array[None]
        if array.dtype.kind not in "fiub" or array.shape[:1] != (rows or 1,) or not array.size:
            batched = f", with a first axis of {rows}" if rows else ""
            raise InputError(f"{self._name} must give real numbers for {name}{batched}.")
        return torch.from_numpy(array.astype(np.float32 if array.dtype == np.float32 else float))


@contextmanager
def _global_generators_seeded(seed: int) -> Iterator[None]:
    """Much code, lenstronomy's too, draws from these. Unseeded, no row could be made again."""
    states = np.random.get_state(), python_random.getstate(), torch.get_rng_state()
    np.random.seed(divmod(seed, 2**32))
    python_random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        python_random.setstate(states[1])
        torch.set_rng_state(states[2])


@cache
def _imported(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    try:
        if not place.endswith(".py"):
            return getattr(importlib.import_module(place), attribute)
        spec: Any = importlib.util.spec_from_file_location(f"_simulator_{Path(place).stem}", place)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        sys.path.append(str(Path(place).parent))  # for the files beside it
        spec.loader.exec_module(module)
        return getattr(module, attribute)
    except Exception as error:
        raise InputError(
            f"The simulator {name} cannot be loaded: {type(error).__name__}: {error}. Write "
            'function = "FILE.py:NAME" or "MODULE:NAME".'
        ) from error
