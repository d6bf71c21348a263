# SPDX-License-Identifier: Apache-2.0
"""From a model to its plain tensors.

Each sync lists them, as `Parts`. Only when those differ from the last sync's does it `survey` them.
"""

from __future__ import annotations

import contextlib
import gc
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import tensorrail as trl

from . import _placement, _tensors
from ._placement import Place, Slice
from ._tensors import Label, Weight


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


Model = Module | Mapping[str, Any]
Rename = Callable[[str], str | None]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes objects for each tensor, and no cycles.

    With 60,000 tensors, collections of the whole heap would take as long as the work itself.
    """
    if not gc.isenabled():  # another thread may be about to enable it, which must then stand
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def _as_module(model: Model) -> Any:
    torch = sys.modules.get("torch")
    return model if torch and isinstance(model, torch.nn.Module) else None


def _dtensor_types() -> tuple[Any, ...]:
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module and hasattr(module, "DTensor") else ()


def state_of(model: Model) -> Mapping[str, Any]:
    if isinstance(model, Mapping):
        return model
    if not hasattr(model, "state_dict"):
        raise TypeError(f"the model is of type {type(model).__name__}; give a Module or a mapping")
    module = _as_module(model)
    if module is not None and type(module).state_dict is sys.modules["torch"].nn.Module.state_dict:
        # Detaching the tensors would take most of its time.
        state: Mapping[str, Any] = module.state_dict(keep_vars=True)
        return state
    return model.state_dict()


def renamed(items: Mapping[str, Any], rename: Rename | None) -> Mapping[str, Any]:
    if rename is None:
        return items
    olds: dict[str, str] = {}
    for old in items:
        if (new := rename(old)) is None:
            continue
        if not isinstance(new, str):
            raise TypeError(f"rename gave {new!r:.200} for {old!r:.200}; return a string or None")
        if olds.setdefault(new, old) != old:
            raise trl.InvalidError(
                f"rename gave {new!r:.200} for both {olds[new]!r:.200} and {old!r:.200}; return "
                "None for one of them"
            )
    return {new: items[old] for new, old in olds.items()}


class Signature(NamedTuple):
    """All that a survey depends on. It refers to no tensor."""

    names: list[str]
    places: dict[int, Place]
    facts: list[object]


class Parts:
    """A model's plain tensors. A DTensor or a list of slices may give several under one name.

    They are kept in columns, since an object for each would keep the garbage collector busy.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.names: list[str] = []
        self.values: list[Any] = []
        self.places: dict[int, Place] = {}  # by index, of those that are not whole
        self.dtensors: dict[int, Any] = {}  # by index; each has a version counter of its own
        nested = (Slice, list, tuple, *_dtensor_types())
        for name, value in state.items():
            if isinstance(value, nested):
                self._unpack(name, value, None)
            else:
                self.names.append(name)
                self.values.append(value)

    def _unpack(self, name: str, value: Any, place: Place | None) -> None:
        if isinstance(value, Slice):
            self._unpack(name, value.tensor, _placement.of_slice(name, value))
        elif isinstance(value, _dtensor_types()):
            for view, inner in _placement.of_dtensor(name, value):
                self.dtensors[len(self.names)] = value
                self._add(name, view, inner.inside(place) if place else inner)
        elif isinstance(value, list | tuple) and value and all(isinstance(v, Slice) for v in value):
            for piece in value:
                self._unpack(name, piece, None)
        else:
            self._add(name, value, place)

    def _add(self, name: str, value: Any, place: Place | None) -> None:
        if place:
            self.places[len(self.names)] = place
        self.names.append(name)
        self.values.append(value)

    def signature(self) -> Signature:
        return Signature(self.names, self.places, list(map(_tensors.facts, self.values)))

    def match(self, signature: Signature) -> bool:
        return (self.names, self.places) == signature[:2] and all(
            map(operator.eq, map(_tensors.facts, self.values), signature.facts)
        )

    def tensors(self, but: frozenset[str] = frozenset()) -> Iterator[tuple[str, Any]]:
        """Each that may have a version counter, with its name."""
        yield from (
            pair for pair in zip(self.names, self.values, strict=True) if pair[0] not in but
        )
        yield from (
            (self.names[i], v) for i, v in self.dtensors.items() if self.names[i] not in but
        )

    def survey(self) -> list[Weight]:
        """The distinct tensors."""
        found: dict[Hashable, Weight] = {}
        for index, (name, value) in enumerate(zip(self.names, self.values, strict=True)):
            weight = _tensors.wrap(Label(name, self.places.get(index)), value)
            weight.index = index
            # Empty ones have no memory to tell them apart.
            key = weight.identity() if weight.size else id(self.dtensors.get(index, value))
            if (first := found.setdefault(key, weight)) is not weight:
                first.labels += weight.labels
        return list(found.values())


def non_persistent(model: Model, state: Mapping[str, Any]) -> dict[str, Any]:
    """A Module's buffers that state_dict() leaves out, less any that cannot be synced."""
    found: dict[str, Any] = {}
    if (module := _as_module(model)) is not None:
        for name, value in module.named_buffers(remove_duplicate=False):
            if name not in state:
                with contextlib.suppress(TypeError, trl.InvalidError):
                    if Parts({name: value}).survey() and value.numel():
                        found[name] = value
    return found


def detached(model: Model, weights: Iterable[Weight]) -> list[str]:
    """The names under which a Module's state_dict() gave a copy, and not the Module's memory."""
    if (module := _as_module(model)) is None:
        return []
    dtensors, strided = _dtensor_types(), sys.modules["torch"].strided
    own = (*module.parameters(), *module.buffers())
    plain = (t._local_tensor if isinstance(t, dtensors) else t for t in own)
    held = {t.untyped_storage().data_ptr() for t in plain if t.layout == strided}
    return [
        weight.name
        for weight in weights
        if weight.size
        and isinstance(weight, _tensors.TorchWeight)
        and weight.value.untyped_storage().data_ptr() not in held
    ]
