"""Keeps track of the scopes: `with` blocks whose triggers only the current thread or task can see."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

from ti_loader.errors import BadValueError
from ti_loader.prompts import lexicon
from ti_loader.prompts.lexicon import Entry, Lexicon, Use

_WAY_OUT = "Use pipe.with_textual_inversions(sources), which gives a pipeline that works anywhere."
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}


@dataclass(eq=False)
class _Scope:
    """One `textual_inversion_scope` block.

    Attributes:
        layers: The scope's lexicon for each tokenizer, under the `identity` of that tokenizer's own lexicon. Once the
            block has ended, these keep only the triggers' names, so that a late use can be refused.
        generator: The frame of the nearest generator among the callers of the block, if there is one.
        ended: Whether the block has ended.
    """

    layers: Mapping[object, Lexicon]
    generator: FrameType | None
    ended: bool = False

    @property
    def is_over(self) -> bool:
        """Whether the block has ended, or a generator that called it has since yielded, which suspends the block."""
        return self.ended or (self.generator is not None and self.generator.f_back is None)


# The scopes that were opened around the current thread or task, innermost first.
_HERE: ContextVar[tuple[_Scope, ...]] = ContextVar("ti_loader_scopes", default=())
_OPEN: set[_Scope] = set()  # The scopes that are open in any thread or task.


@contextmanager
def opened(layers: Mapping[object, Lexicon]) -> Iterator[None]:
    """Put these lexicons in front of the tokenizers' own, for this thread or task and the tasks that it starts."""
    scope = _Scope(layers, next((frame for frame in _callers() if frame.f_code.co_flags & inspect.CO_GENERATOR), None))
    _HERE.set((scope, *_HERE.get()))
    _OPEN.add(scope)
    try:
        yield
    finally:
        # A task that was started inside the block keeps its copy of the context, so the scope itself must end.
        scope.ended, scope.generator = True, None
        scope.layers = {own: _names_of(layer) for own, layer in layers.items()}
        _OPEN.discard(scope)
        _HERE.set(tuple(other for other in _HERE.get() if other is not scope))


def _names_of(layer: Lexicon) -> Lexicon:
    """A lexicon with the same triggers and no vectors."""
    names = Lexicon()
    for entry in layer.entries.values():
        names.add(Entry(entry.trigger, entry.key, aliases=entry.aliases, row_triggers=entry.row_triggers))
    return names


def visible(loaded: Sequence[Lexicon]) -> list[Lexicon]:
    """The lexicons that this thread or task sees: each loaded one, preceded by those of the scopes open on it."""
    here = [scope.layers for scope in _HERE.get() if not scope.is_over]
    return [
        found for own in loaded for found in (*(layers[own.identity] for layers in here if own.identity in layers), own)
    ]


def refuse_out_of_reach(text: str, uses: Sequence[Use], loaded: Sequence[Lexicon]) -> None:
    """Refuse a trigger that would be read as plain text only because its scope does not apply here.

    There are two cases. The trigger's scope has ended, and this task was started inside it. Or no scope is open here,
    and the trigger is in angle brackets and belongs to a scope of another thread or task. That usually happens when a
    scope hands work to an executor.
    """
    here = [scope for scope in _HERE.get() if any(own.identity in scope.layers for own in loaded)]
    hidden = [scope for scope in here if scope.is_over]
    if "<" in text and len(hidden) == len(here):
        hidden += _OPEN.copy()
    for scope in hidden:
        for use in lexicon.find(text, [scope.layers[own.identity] for own in loaded if own.identity in scope.layers]):
            is_claimed = any(other.start < use.end and use.start < other.end for other in uses)
            if not is_claimed and (scope in here or (use.key[0], use.key[-1]) == ("<", ">")):
                raise BadValueError(
                    f"{text[use.start : use.end]!r} belongs to a textual_inversion_scope that has ended, or that "
                    f"another thread, task or generator opened. {_WAY_OUT}"
                )


def refuse_generator() -> None:
    """Refuse a `with` block in a generator, which would leave its scope open for whoever it yields to."""
    owner = next(_callers(), None)
    if owner and owner.f_code.co_flags & _GENERATOR:
        raise BadValueError(
            f"{owner.f_code.co_name} is a generator, and a textual_inversion_scope in it would stay open for its "
            f"caller at each yield. {_WAY_OUT}"
        )


def _callers() -> Iterator[FrameType]:
    """The frames of the call stack, nearest first, without those that only enter a context manager.

    So a generator under `@contextmanager` is passed over. It is safe, because it yields only to its own `with` block.
    """
    frame = inspect.currentframe()
    while frame:
        names = (own.f_code.co_name for own in (frame, frame.f_back) if own)
        if frame.f_globals is not globals() and _ENTERING.isdisjoint(names):
            yield frame
        frame = frame.f_back
