"""Tokenizers in which one trigger stands for several tokens. Only public methods of transformers are overridden."""

from typing import TYPE_CHECKING, Any, cast

from tokenizers import AddedToken
from transformers import BatchEncoding, CLIPTokenizer, T5Tokenizer
from transformers.utils import to_py_obj

from ti_loader.embedding import MAX_VECTORS, checked_trigger
from ti_loader.errors import BadValueError
from ti_loader.pipeline import expansion, patches
from ti_loader.pipeline.vocabulary import (
    ATTRIBUTE,
    LOCK,
    Vocabulary,
    added_tokens,
    reserve,
    words_of,
)
from ti_loader.prompts import saved_tokens
from ti_loader.prompts.lexicon import FIRST_PRIVATE_ID, Entry, look_up
from ti_loader.prompts.triggers import key_of
from ti_loader.prompts.words import RESERVED, reserved_token

_Base = CLIPTokenizer if TYPE_CHECKING else object
# The options that transformers also takes by position.
_CALL_ARGUMENTS = "add_special_tokens", "padding", "truncation", "max_length", "stride"
_ENCODE_ARGUMENTS = *_CALL_ARGUMENTS, "padding_side", "return_tensors"


class MultiTokenMixin(_Base):  # type: ignore[misc,valid-type]
    """Added tokens match inside words and cannot be removed, so triggers are found here instead."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__[ATTRIBUTE] = Vocabulary()
        super().__init__(*args, **kwargs)
        _take_over(self)

    @property
    def token_map(self) -> dict[str, list[str]]:
        """Each trigger with its N token strings."""
        own = Vocabulary.of(self)
        entries = (entry for entry in own.entries().values() if entry.rows)
        return {entry.trigger: list(map(reserved_token, own.ids_of(entry, entry.rows))) for entry in entries}

    def add_placeholder_tokens(self, placeholder_token: str, num_vec_per_token: int = 1) -> None:
        """Add a trigger that stands for new tokens at the end of the vocabulary. Their rows of the table are yours.

        Args:
            placeholder_token: The trigger.
            num_vec_per_token: How many tokens it stands for.

        Raises:
            BadValueError: The tokenizer knows the trigger already.

        Example:
            >>> pipe.tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=2)
            >>> len(pipe.tokenizer.token_map["<mine>"])
            2
        """
        trigger, own = checked_trigger(placeholder_token), Vocabulary.of(self)
        if type(num_vec_per_token) is not int or not 1 <= num_vec_per_token <= MAX_VECTORS:
            raise BadValueError(f"num_vec_per_token is {num_vec_per_token!r}. Pass 1 to {MAX_VECTORS}.")
        key = key_of(trigger)
        with LOCK:
            if key in own.lexicon.entries or words_of(self).is_word(key):
                raise BadValueError(f"The tokenizer already knows {trigger!r}. Choose another trigger.")
            start = max(len(self), own.table.end if own.table else 0)
            reserve(self, start + num_vec_per_token)
            own.add_placeholder(Entry(trigger, key, table_ids=tuple(range(start, start + num_vec_per_token))))

    def replace_placeholder_tokens_in_text(
        self, text: Any, vector_shuffle: bool = False, prop_tokens_to_load: float = 1.0
    ) -> Any:
        """Replace each trigger in a string, or in a list of them, by its tokens.

        Args:
            text: A prompt or a list of prompts.
            vector_shuffle: Put each trigger's tokens in an order drawn from Python's `random`.
            prop_tokens_to_load: Keep the first `min(N, 1 + floor(N * p))` of a trigger's N tokens.

        Returns:
            Text that tokenises like the original. The same characters in a plain `str` reach no vector.
        """
        own, sampling = Vocabulary.of(self), (vector_shuffle, prop_tokens_to_load)
        return expansion.each_text(
            text, lambda one: expansion.expand(one, expansion.uses_in(one, self, *sampling), own)
        )

    def __call__(
        self,
        text: Any = None,
        text_pair: Any = None,
        text_target: Any = None,
        text_pair_target: Any = None,
        *args: Any,
        vector_shuffle: bool = False,
        prop_tokens_to_load: float = 1.0,
        **options: Any,
    ) -> BatchEncoding:
        """As in transformers, with the two options of `replace_placeholder_tokens_in_text`."""
        options |= dict(zip(_CALL_ARGUMENTS, args, strict=False))
        stock, sampling = super().__call__, (vector_shuffle, prop_tokens_to_load)
        if text_target is None:
            return expansion.Tokenising(self, *sampling).run(stock, text, text_pair, options)
        targets = expansion.Tokenising(self, *sampling).run(stock, text_target, text_pair_target, options)
        if text is None:
            return targets
        result = expansion.Tokenising(self, *sampling).run(stock, text, text_pair, options)
        result["labels"] = targets["input_ids"]
        return result

    def encode(self, text: Any, text_pair: Any = None, *args: Any, **options: Any) -> list[int]:
        """As in transformers, with the two options of `replace_placeholder_tokens_in_text`."""
        options |= dict(zip(_ENCODE_ARGUMENTS, args, strict=False))
        return cast(list[int], self(text, text_pair, **options)["input_ids"])

    def tokenize(
        self, text: str, pair: str | None = None, add_special_tokens: bool = False, **options: Any
    ) -> list[str]:
        result = self(text, pair, add_special_tokens=add_special_tokens, **options)
        pairs = zip(result.tokens(), result["input_ids"], strict=True)
        return [reserved_token(token) if token >= FIRST_PRIVATE_ID else name for name, token in pairs]

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> Any:
        """As in transformers. The ids of a trigger decode as the trigger."""
        ids = to_py_obj(token_ids)
        ids = ids["input_ids"] if isinstance(ids, dict) else [ids] if isinstance(ids, int) else ids
        if len(ids) and isinstance(ids[0], list | tuple):
            return [self.decode(row, skip_special_tokens, **options) for row in ids]
        stock = super().decode
        # CLIP's tokenizer removes `</w>` with a patch that pickle and deepcopy lose.
        pieces = (
            piece
            if isinstance(piece, str)
            else stock(piece, skip_special_tokens, **options).replace("</w>", " ").strip()
            for piece in expansion.collapse(ids, Vocabulary.of(self))
        )
        return " ".join(filter(None, pieces))

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        """As in transformers. A trigger gives its first id and, as in diffusers, `trigger_1` its second."""
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        if self.backend_tokenizer.token_to_id(tokens) is None and (found := _id_of(tokens, Vocabulary.of(self))):
            return found
        return super().convert_tokens_to_ids(tokens)

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, int):
            return reserved_token(ids) if ids >= FIRST_PRIVATE_ID else super().convert_ids_to_tokens(ids)
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self.convert_ids_to_tokens(token) for token in map(int, ids) if token not in skipped]

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        """Without the reserved tokens, which diffusers would take for embeddings of its own."""
        return dict(added_tokens(self))

    def add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        own = Vocabulary.of(self)
        with LOCK:
            reserve(self, own.table.end if own.table else 0)
            own.root.cache = None
            return cast(int, super().add_tokens(new_tokens, special_tokens))

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """Save as a stock tokenizer with the same ids. This class reads its triggers back."""
        return cast(tuple[str, ...], as_stock(self, compact=False)[0].save_pretrained(save_directory, *args, **kwargs))


class MultiTokenCLIPTokenizer(MultiTokenMixin, CLIPTokenizer):
    """A `CLIPTokenizer` that expands triggers. It is safe to share between threads.

    Example:
        >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
        >>> tokenizer.add_placeholder_tokens("<cat-toy>", num_vec_per_token=4)
        >>> len(tokenizer("a <cat-toy>", add_special_tokens=False).input_ids)
        5
    """

    __module__ = "ti_loader.tokenizer"  # Saved folders can name it.


class MultiTokenT5Tokenizer(MultiTokenMixin, T5Tokenizer):
    """A `T5Tokenizer` that expands triggers."""

    __module__ = "ti_loader.tokenizer"


def adopt(tokenizer: CLIPTokenizer | T5Tokenizer) -> MultiTokenMixin:
    """Make a stock tokenizer expand triggers, in place."""
    if not isinstance(tokenizer, MultiTokenMixin):
        _take_over(tokenizer)
        is_clip = isinstance(tokenizer, CLIPTokenizer)
        patches.change_class(tokenizer, MultiTokenCLIPTokenizer if is_clip else MultiTokenT5Tokenizer)
    return cast(MultiTokenMixin, tokenizer)


def _take_over(tokenizer: Any) -> None:
    """Give a tokenizer a vocabulary, with the triggers that it was saved with."""
    own = Vocabulary()
    if note := tokenizer.init_kwargs.get(saved_tokens.STATE_KEY):
        backend, entries = saved_tokens.read(tokenizer.backend_tokenizer, note)
        patches.set_backend(tokenizer, backend)
        own.saved_note = tokenizer.init_kwargs.pop(saved_tokens.STATE_KEY)
        for entry in entries:
            own.add_placeholder(entry)
    vars(tokenizer)[ATTRIBUTE] = own


def as_stock(tokenizer: Any, *, compact: bool) -> tuple[Any, list[int]]:
    """A stock tokenizer with the loaded triggers as added tokens, and the live id behind each of its ids."""
    with LOCK:
        entries = [entry for entry in Vocabulary.of(tokenizer).root.lexicon.entries.values() if entry.table_ids]
        reserve(tokenizer, max((max(entry.table_ids) + 1 for entry in entries), default=0))
        backend, note, ids = saved_tokens.write(tokenizer.backend_tokenizer, entries, compact=compact)
    stock = patches.shallow_twin(tokenizer, CLIPTokenizer if isinstance(tokenizer, CLIPTokenizer) else T5Tokenizer)
    patches.set_backend(stock, backend)
    stock.init_kwargs = tokenizer.init_kwargs | ({saved_tokens.STATE_KEY: note} if note["triggers"] else {})
    return stock, ids


def _id_of(token: str, own: Vocabulary) -> int | None:
    if token.startswith(RESERVED) and (number := token[len(RESERVED) : -1]).isdecimal():
        return int(number) if own.owner(int(number)) else None
    trigger, _, suffix = token.rpartition("_")
    names = [(token, 0)] + ([(trigger, int(suffix))] if suffix.isdecimal() and len(suffix) < 5 and int(suffix) else [])
    with LOCK:
        for name, row in names:
            if (found := look_up(key_of(name), own.lexicons())) and row < len(found[1]):
                return own.ids_of(*found)[row]
    return None
