"""Records what ti_loader's token ids mean to one text encoder, and hooks the encoder to supply their vectors."""

from collections import deque
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from ti_loader.errors import BadValueError
from ti_loader.pipeline import patches
from ti_loader.pipeline.text_encoders import Encoder, input_module, table_in
from ti_loader.prompts.lexicon import FIRST_PRIVATE_ID, MAX_ROWS, Entry, Lexicon

_ATTRIBUTE = "ti_loader_table"
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOATS}
# Every `IdTable` by its number. A compiled graph can hold a number, but not a Python object.
_TABLES: WeakValueDictionary[int, IdTable] = WeakValueDictionary()


class IdTable:
    """The entries behind ti_loader's token ids in one encoder. This is not the encoder's own token table.

    It is stored on the encoder, so all pipelines with that encoder share it. The vectors always come from the entries.
    The rows of the token table are only a copy for other tools, so nothing that happens to them can change what a
    trigger means.

    Attributes:
        rows: For each row of the token table that ti_loader owns, the entry that has it, or None.
        free: The rows with no entry, the longest unused first.
        handed_out: The rows whose ids a tokenizer has given to a caller, who may have kept them.
        reused: The handed-out rows that have since gone to another entry. Their ids stay refused, so that kept ids
            never mean another embedding. The tokenizer gives the new entry's private ids instead.
        start: No row before this one is ti_loader's.
        end: No row from this one on is ti_loader's.
        lent: The entries whose private ids the encoder accepts, by their first id. The references are weak, so the
            ids are valid only while something else, such as a plan or a tenant, keeps the entry alive.
        retired: Unloaded entries that a call in flight still holds. Their rows are not given out again until it ends.
        bundled: For each LoRA adapter, the key and the private id of each embedding that came with it.
        tenants: The lexicons of the tenants that loaded such a LoRA.
        in_use: Whether a tokenizer is paired with the encoder. It is false in a copy of the encoder alone.
        number: The number by which a compiled graph finds this object.
    """

    def __init__(self) -> None:
        self.rows: dict[int, Entry | None] = {}
        self.free: deque[int] = deque()
        self.handed_out: set[int] = set()
        self.reused: set[int] = set()
        self.start, self.end = FIRST_PRIVATE_ID, 0
        self.bundled: dict[str, dict[str, int]] = {}
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("rows", "free", "handed_out", "reused", "start", "end", "bundled")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.lent: WeakValueDictionary[int, Entry] = WeakValueDictionary()
        self.retired: WeakValueDictionary[int, Entry] = WeakValueDictionary()
        self.tenants: WeakSet[Lexicon] = WeakSet()
        self.in_use, self.number = False, id(self)
        _TABLES[self.number] = self
        for entry in filter(None, map(self.rows.get, self.reused)):  # These go by private ids, in a copy too.
            self.lend(entry)

    @staticmethod
    def of(encoder: Encoder) -> IdTable:
        """The encoder's `IdTable`. The first call makes it, and adds the hook that supplies the vectors."""
        inputs = input_module(encoder)
        if _ATTRIBUTE not in vars(inputs):
            vars(inputs)[_ATTRIBUTE] = IdTable()
            inputs.register_forward_pre_hook(_supply_vectors, with_kwargs=True)
            patches.outdate_compiled_graphs(table_in(inputs))
        table: IdTable = vars(inputs)[_ATTRIBUTE]
        return table

    @staticmethod
    def forget(encoder: Encoder) -> None:
        """Make a shallow copy of an encoder read its own token table again."""
        vars(input_module(encoder))[_ATTRIBUTE] = IdTable()

    def own(self, ids: Iterable[int]) -> None:
        """Record that these rows are ti_loader's. They have no entry, and are not in `free` yet."""
        rows = dict.fromkeys(ids)
        self.rows |= rows
        self.start, self.end = min([self.start, *rows]), max(self.end, max(rows, default=-1) + 1)

    def holds(self, entry: Entry) -> bool:
        """Whether this entry has rows of the token table now."""
        return bool(entry.table_ids) and self.rows.get(entry.table_ids[0]) is entry

    def held_rows(self) -> dict[int, Entry]:
        """The rows in `free` that a call in flight still needs, each with its unloaded entry."""
        return {row: entry for held in self.retired.valuerefs() if (entry := held()) for row in entry.table_ids}

    def count_free(self) -> int:
        """How many rows a load could take now."""
        return len(self.free) - len(self.held_rows())

    def take(self, count: int) -> tuple[int, ...]:
        """Remove and return the `count` free rows that have been unused the longest."""
        held = self.held_rows() if self.retired else {}
        taken: list[int] = []
        while len(taken) < count:
            row = self.free.popleft()
            (self.free if row in held else taken).append(row)
        self.reused |= self.handed_out.intersection(taken)
        return tuple(taken)

    def hand_out(self, entry: Entry) -> bool:
        """Whether a caller may be given the ids of this entry's rows. If so, they are recorded as handed out."""
        if not self.holds(entry) or not self.reused.isdisjoint(entry.table_ids):
            return False
        self.handed_out.update(entry.table_ids)
        return True

    def lend(self, entry: Entry) -> None:
        """Make the encoder accept the entry's private ids, for as long as the entry is alive."""
        self.lent[entry.private_id] = entry

    def owner(self, token: int) -> tuple[Entry, int] | None:
        """The entry that an id stands for and the index of its vector, or None if the id stands for none."""
        if token >= FIRST_PRIVATE_ID:
            entry, row = self.lent.get(token - token % MAX_ROWS), token % MAX_ROWS
            return (entry, row) if entry and row in entry.rows else None
        if token in self.reused:
            return None
        entry = self.rows.get(token) or (self.held_rows().get(token) if self.retired else None)
        return (entry, entry.table_ids.index(token)) if entry else None

    def look_up(self, ids: torch.Tensor, like: torch.Tensor) -> tuple[list[int], list[torch.Tensor]]:
        """Find ti_loader's ids in a tensor. Return their places in the flattened ids, and a `[D]` vector for each.

        The vectors are on the device of `ids`. `like` is the weight of the token table, which gives their width and
        dtype. An id whose embedding is gone is an error.
        """
        places, vectors = [], []
        cast: dict[Entry, tuple[torch.Tensor, ...]] = {}
        for place, token in enumerate(ids.flatten().tolist()):
            if token >= self.start and (token >= FIRST_PRIVATE_ID or token in self.rows):
                if not (found := self.owner(token)):
                    raise BadValueError(
                        f"The token id {token} belongs to an embedding that was unloaded, or to a request that has "
                        "ended. Tokenise the prompt again."
                    )
                entry, row = found
                if entry not in cast:
                    check_fit(entry, like)
                    cast[entry] = entry.vectors.to(ids.device, like.dtype).unbind()
                places.append(place)
                vectors.append(cast[entry][row])
        return places, vectors


def is_quantised(weight: torch.Tensor) -> bool:
    """Whether a library such as torchao or bitsandbytes packs this weight, so that no single row can be written."""
    return type(weight) not in (torch.Tensor, torch.nn.Parameter) or not weight.dtype.is_floating_point


def is_plain(weight: torch.Tensor) -> bool:
    """Whether this is an ordinary floating-point weight, whose rows can hold an embedding's vectors."""
    return weight.dtype in FLOATS and not is_quantised(weight)


def check_plain(weight: torch.Tensor) -> None:
    """Refuse a token table whose rows cannot be written, or would round a vector to a few bits."""
    if not is_plain(weight):
        kind = type(weight)
        is_subclass = kind not in (torch.Tensor, torch.nn.Parameter)
        found = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}" if is_subclass else weight.dtype
        raise BadValueError(
            f"The text encoder's token table is quantised, as {found}, so embeddings cannot be put into it or taken "
            "out. Keep that one layer in float32, float16 or bfloat16, and quantise only the others."
        )


def check_fit(entry: Entry, weight: torch.Tensor) -> None:
    """Refuse vectors that are too wide, too narrow or too large for a token table, which may have changed."""
    if weight.dtype not in FLOATS:
        check_plain(weight)
    if entry.vectors.shape[1] != weight.shape[1]:
        raise BadValueError(
            f"{_label(entry)} has width {entry.vectors.shape[1]}, but the new text encoder needs {weight.shape[1]}. "
            "Give the pipeline a fresh tokenizer too, or unload before changing encoders."
        )
    if entry.magnitude > _LARGEST[weight.dtype]:
        raise BadValueError(
            f"{_label(entry)} holds the value {entry.magnitude:g}, which overflows the encoder's {weight.dtype}. "
            "Run the text encoder in float32 or bfloat16, or use another copy of the embedding."
        )


def _label(entry: Entry) -> str:
    return entry.embedding.label if entry.embedding else f"Embedding {entry.trigger!r}"


def is_own_hook(hook: object) -> bool:
    return hook is _supply_vectors


def _supply_vectors(
    inputs: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[tuple[object, ...], dict[str, Any]] | None:
    """The forward pre-hook that turns ids into `inputs_embeds` if any is ti_loader's. It leaves other calls alone."""
    ids, words, table = kwargs.get("input_ids"), table_in(inputs), getattr(inputs, _ATTRIBUTE)
    if ids is None or kwargs.get("inputs_embeds") is not None:
        return None
    if patches.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return None  # A graph that another tool exports reads the copy in the token table.
    weight = words.weight
    if torch.compiler.is_compiling():
        ours, vectors = _look_up_at_run_time(ids, table.number, weight.shape[1], weight.dtype)
    else:
        places, found = table.look_up(ids, weight)
        if not places:
            return None
        ours, vectors = _spread(ids, places, found, weight)
    plain = words(
        ids.masked_fill(ours & (ids >= weight.shape[0]), 0).to(ids.device if weight.is_meta else weight.device)
    ).to(ids.device)
    return args, kwargs | {"input_ids": None, "inputs_embeds": torch.where(ours[..., None], vectors.to(plain), plain)}


def _spread(
    ids: torch.Tensor, places: list[int], vectors: list[torch.Tensor], like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A `[B, S]` mask of these places, and a `[B, S, D]` tensor with the vectors at them and zeros elsewhere."""
    ours = ids.new_zeros(ids.numel(), dtype=torch.bool)
    spread = ids.new_zeros(ids.numel(), like.shape[1], dtype=like.dtype)
    if places:
        index = torch.tensor(places, device=ids.device)
        ours[index], spread[index] = True, torch.stack(vectors)
    return ours.view(ids.shape), spread.view(*ids.shape, -1)


@torch.library.custom_op("ti_loader::look_up", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _look_up_at_run_time(
    ids: torch.Tensor, table: int, width: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """`IdTable.look_up` as a custom operator. A compiled graph runs it as Python, so a swap needs no new graph."""
    like = torch.empty(0, width, dtype=dtype)
    return _spread(ids, *_TABLES[table].look_up(ids, like), like)


@_look_up_at_run_time.register_fake
def _shapes(ids: torch.Tensor, table: int, width: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    return ids.new_empty(ids.shape, dtype=torch.bool), ids.new_empty(*ids.shape, width, dtype=dtype)
