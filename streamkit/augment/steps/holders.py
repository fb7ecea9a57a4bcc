"""Objects of the user's that call recipes, as for several views of one photo."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from streamkit.augment.canvas import finished
from streamkit.augment.generators import Generators
from streamkit.augment.pillow import decode_whole
from streamkit.augment.steps.base import HOLDER, TransformStep, fuses, registered_step, step_class
from streamkit.augment.steps.color import TimmErasingStep

_MOST_HELD = 64  # a longer list is data
#: The ids of the holders that are being translated, one of whose recipes may hold them in turn.
_within: ContextVar[tuple[int, ...]] = ContextVar("within", default=())


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) <= _MOST_HELD


def _recipes_in(holder: Any) -> list[Any]:
    """Those in its attributes, and in their lists."""
    values = (item for value in vars(holder).values() for item in (value if _is_list(value) else [value]))
    return [v for v in values if registered_step(type(v)) and not isinstance(v, torch.nn.Sequential)]


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A value or a list of them, which is copied only if an item changes."""
    if not _is_list(value):
        return replace(value)
    items = list(map(replace, value))
    return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)


@fuses(HOLDER)
class HolderStep(TransformStep):
    """The holder's own code runs on a twin, whose recipes are fused. What that changes goes to the holder."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        token = _within.set((*_within.get(), id(transform)))
        try:
            self.held = [step_class(recipe)(recipe) for recipe in _recipes_in(transform)]
        finally:
            _within.reset(token)

    @staticmethod
    def suits(transform: Any) -> bool:
        """Whether it has recipes, and is plain enough that a twin can stand in for it."""
        cls: Any = type(transform)
        is_plain = cls.__setattr__ is object.__setattr__ and cls.__new__ is object.__new__
        if (
            not is_plain
            or hasattr(cls, "__del__")
            or hasattr(cls, "__slots__")
            or id(transform) in _within.get()
        ):
            return False
        if not hasattr(transform, "__dict__") or any(
            b.__module__.startswith("torchvision.") for b in cls.__mro__
        ):
            return False
        has_own_methods = any(
            getattr(value, "__self__", None) is transform
            for value in vars(transform).values()
            if callable(value)
        )
        return not has_own_methods and bool(_recipes_in(transform))

    def run(self, value: Any, rng: Generators) -> Any:
        fused = {id(step.transform): _FusedRecipe(step, rng) for step in self.held}
        own, twin = vars(self.transform), object.__new__(type(self.transform))
        given = {name: _replaced(held, lambda item: fused.get(id(item), item)) for name, held in own.items()}
        vars(twin).update(given)
        decode_whole(value := finished(value))
        try:
            return twin(value)
        finally:
            self._take_changes(given, vars(twin))

    def _take_changes(self, given: dict[str, Any], left: dict[str, Any]) -> None:
        own = vars(self.transform)
        for name in given.keys() - left.keys():
            del own[name]
        for name, value in left.items():
            plain = _replaced(value, lambda item: item._recipe if type(item) is _FusedRecipe else item)
            if name not in given or value is not given[name]:
                own[name] = plain
            elif type(value) is list and value is not own[name]:
                own[name][:] = plain

    def is_current(self) -> bool:
        """Other recipes that it is given later run as they are."""
        return all(step.is_current() for step in self.held)


def _write_to_their_input(steps: Sequence[TransformStep]) -> bool:
    return any(
        isinstance(step, TimmErasingStep) or getattr(step.transform, "inplace", False) for step in steps
    )


class _FusedRecipe:
    """Passes for a recipe, and is faster to call."""

    def __init__(self, step: TransformStep, rng: Generators) -> None:
        vars(self).update(_recipe=step.transform, _step=step, _rng=rng)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if len(inputs) != 1 or named or not self._step.is_current():
            return self._recipe(*inputs, **named)
        if isinstance(inputs[0], torch.Tensor) and _write_to_their_input(list(self._step.walk())):
            return self._recipe(*inputs)  # the holder may count on that
        return finished(self._step.run(inputs[0], self._rng))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_recipe"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._recipe, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._recipe)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._recipe.__reduce_ex__(protocol)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._recipe

    def __hash__(self) -> int:
        return hash(self._recipe)

    def __repr__(self) -> str:
        return repr(self._recipe)
