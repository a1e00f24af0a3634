"""Tokenizers in which one trigger stands for several tokens. They override only public methods of transformers."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import AddedToken
from transformers import BatchEncoding, CLIPTokenizer, T5Tokenizer
from transformers.utils import to_py_obj

from ti_loader.embedding import MAX_VECTORS, checked_trigger
from ti_loader.errors import BadValueError
from ti_loader.pipeline import expansion, patches
from ti_loader.pipeline.expansion import Texts
from ti_loader.pipeline.text_encoders import TextTokenizer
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
    """The methods that make a CLIP or T5 tokenizer expand triggers.

    Triggers are not transformers' added tokens, because those match inside words and cannot be removed. This class
    finds them in the text itself, and gives each of their vectors an id.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__[ATTRIBUTE] = Vocabulary()
        super().__init__(*args, **kwargs)
        _take_over(self)

    @property
    def token_map(self) -> dict[str, list[str]]:
        """A dict of each trigger with its token strings, one for each vector.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> len(tokenizer.token_map["<mine>"])
            3
        """
        own = Vocabulary.of(self)
        entries = (entry for entry in own.entries().values() if entry.rows)
        return {entry.trigger: list(map(reserved_token, own.ids_of(entry, entry.rows))) for entry in entries}

    def add_placeholder_tokens(self, placeholder_token: str, num_vec_per_token: int = 1) -> None:
        """Add a trigger that stands for new tokens at the end of the vocabulary.

        ti_loader supplies no vectors for them. Resize the encoder's token table, and fill or train their rows yourself.

        Args:
            placeholder_token: The trigger.
            num_vec_per_token: How many tokens it stands for.

        Raises:
            BadValueError: The trigger is invalid or the tokenizer knows it already, or the number is not 1 to 1,024.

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

    def replace_placeholder_tokens_in_text[Prompts: (str, list[str])](
        self, text: Prompts, vector_shuffle: bool = False, prop_tokens_to_load: float = 1.0
    ) -> Prompts:
        """Replace each trigger in a string, or in a list of them, by its tokens.

        Args:
            text: A prompt or a list of prompts.
            vector_shuffle: Put each trigger's tokens in an order drawn from Python's `random`.
            prop_tokens_to_load: Keep the first `min(N, 1 + floor(N * p))` of a trigger's N tokens.

        Returns:
            Text that this tokenizer reads as those tokens. It is a subclass of `str` that remembers its triggers, so
            a plain `str` with the same characters does not fire them.

        Raises:
            BadValueError: `prop_tokens_to_load` is not a number from 0 to 1.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> tokenizer.replace_placeholder_tokens_in_text("<mine>").split() == tokenizer.token_map["<mine>"]
            True
        """
        own, sampling = Vocabulary.of(self), (vector_shuffle, prop_tokens_to_load)
        return expansion.each_text(
            text, lambda one: expansion.expand(one, expansion.uses_in(one, self, *sampling), own)
        )

    def __call__(
        self,
        text: "Texts | None" = None,
        text_pair: "Texts | None" = None,
        text_target: "Texts | None" = None,
        text_pair_target: "Texts | None" = None,
        *args: Any,
        vector_shuffle: bool = False,
        prop_tokens_to_load: float = 1.0,
        **options: Any,
    ) -> BatchEncoding:
        """Tokenise texts as transformers does, and give each trigger one id for each of its vectors.

        Args:
            text: A text or a batch of texts.
            text_pair: The second text of each pair.
            text_target: Texts whose ids are returned as `labels`.
            text_pair_target: The second text of each target pair.
            *args: Transformers' options by position, from `add_special_tokens` on.
            vector_shuffle: Put each trigger's tokens in an order drawn from Python's `random`.
            prop_tokens_to_load: Keep the first `min(N, 1 + floor(N * p))` of a trigger's N tokens.
            **options: Transformers' options, such as `padding`, `truncation` and `return_tensors`.

        Returns:
            Transformers' usual result, with `input_ids` and `attention_mask`.

        Raises:
            BadValueError: Truncation would drop a vector, or would drop text from tensors that hold a loaded trigger.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> len(tokenizer("a <mine>", add_special_tokens=False).input_ids)
            4
        """
        options |= dict(zip(_CALL_ARGUMENTS, args, strict=False))
        stock, sampling = super().__call__, (vector_shuffle, prop_tokens_to_load)
        if text_target is None:
            return expansion.TokenizerCall(self, *sampling).run(stock, text, text_pair, options)
        targets = expansion.TokenizerCall(self, *sampling).run(stock, text_target, text_pair_target, options)
        if text is None:
            return targets
        result = expansion.TokenizerCall(self, *sampling).run(stock, text, text_pair, options)
        result["labels"] = targets["input_ids"]
        return result

    def encode(self, text: Texts, text_pair: "Texts | None" = None, *args: Any, **options: Any) -> list[int]:
        """Turn one text into token ids.

        Args:
            text: The text.
            text_pair: A second text to follow it.
            *args: Transformers' options by position, from `add_special_tokens` on.
            **options: The options of `__call__`, including `vector_shuffle` and `prop_tokens_to_load`.

        Returns:
            The ids, with one for each vector of a trigger.

        Raises:
            BadValueError: Truncation would drop a vector.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> len(tokenizer.encode("<mine>", add_special_tokens=False, prop_tokens_to_load=0.5))
            2
        """
        options |= dict(zip(_ENCODE_ARGUMENTS, args, strict=False))
        return cast(list[int], self(text, text_pair, **options)["input_ids"])

    def tokenize(
        self, text: str, pair: str | None = None, add_special_tokens: bool = False, **options: Any
    ) -> list[str]:
        """Split one text into token strings.

        Args:
            text: The text.
            pair: A second text to follow it.
            add_special_tokens: Include the start and end tokens.
            **options: The options of `__call__`.

        Returns:
            The tokens. A trigger gives those that `token_map` lists for it.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> tokenizer.tokenize("<mine>") == tokenizer.token_map["<mine>"]
            True
        """
        result = self(text, pair, add_special_tokens=add_special_tokens, **options)
        pairs = zip(result.tokens(), result["input_ids"], strict=True)
        return [reserved_token(token) if token >= FIRST_PRIVATE_ID else name for name, token in pairs]

    def decode(
        self,
        token_ids: int | Sequence[int] | Sequence[Sequence[int]] | NDArray[np.integer] | torch.Tensor | BatchEncoding,
        skip_special_tokens: bool = False,
        **options: Any,
    ) -> str | list[str]:
        """Turn token ids back into text. The ids of a trigger become the trigger, written once.

        Args:
            token_ids: One id, a sequence of ids, or a batch of sequences.
            skip_special_tokens: Leave out the start, end and padding tokens.
            **options: Transformers' other options for decoding.

        Returns:
            The text, or a list of texts for a batch.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> tokenizer.decode(tokenizer.encode("a <mine>"), skip_special_tokens=True)
            'a <mine>'
        """
        ids = to_py_obj(token_ids)
        ids = ids["input_ids"] if isinstance(ids, dict) else [ids] if isinstance(ids, int) else ids
        if len(ids) and isinstance(ids[0], list | tuple):
            return [str(self.decode(row, skip_special_tokens, **options)) for row in ids]
        stock = super().decode
        # `</w>` is removed here, because CLIP's tokenizer does it with a patch that pickle and deepcopy lose.
        pieces = (
            piece
            if isinstance(piece, str)
            else stock(piece, skip_special_tokens, **options).replace("</w>", " ").strip()
            for piece in expansion.collapse(ids, Vocabulary.of(self))
        )
        return " ".join(filter(None, pieces))

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int: ...
    @overload
    def convert_tokens_to_ids(self, tokens: list[str] | tuple[str, ...]) -> list[int]: ...
    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int]:
        """Look up the ids of token strings.

        Args:
            tokens: One token or several. A trigger stands for its first vector and, as in diffusers, `trigger_1` for
                its second.

        Returns:
            One id, or a list of them. A token that is not known gives the id of the unknown token.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> first, second = tokenizer.convert_tokens_to_ids(["<mine>", "<mine>_1"])
            >>> second - first
            1
        """
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        if self.backend_tokenizer.token_to_id(tokens) is None and (found := _id_of(tokens, Vocabulary.of(self))):
            return found
        return cast(int, super().convert_tokens_to_ids(tokens))

    @overload
    def convert_ids_to_tokens(self, ids: int, skip_special_tokens: bool = False) -> str: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int], skip_special_tokens: bool = False) -> list[str]: ...
    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> str | list[str]:
        """Look up the token strings of ids.

        Args:
            ids: One id or several.
            skip_special_tokens: Leave the start, end and padding tokens out of a list.

        Returns:
            One token, or a list of them. A trigger's ids give the tokens that `token_map` lists for it.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> tokenizer.convert_ids_to_tokens(tokenizer.encode("<mine>")[1:-1]) == tokenizer.token_map["<mine>"]
            True
        """
        if isinstance(ids, int):
            return reserved_token(ids) if ids >= FIRST_PRIVATE_ID else super().convert_ids_to_tokens(ids)
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self.convert_ids_to_tokens(token) for token in map(int, ids) if token not in skipped]

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        """The added tokens by id, without those reserved for triggers, which diffusers would take for its own."""
        return dict(added_tokens(self))

    def add_tokens(
        self, new_tokens: str | AddedToken | Sequence[str | AddedToken], special_tokens: bool = False
    ) -> int:
        """Add ordinary tokens as transformers does. Their ids come after all those reserved for triggers.

        Args:
            new_tokens: One token or several.
            special_tokens: Whether they are special tokens.

        Returns:
            The number of tokens that were added.

        Example:
            >>> pipe.tokenizer.add_tokens(["<plain>"])
            1
        """
        own = Vocabulary.of(self)
        with LOCK:
            reserve(self, own.table.end if own.table else 0)
            own.root.cache = None
            return cast(int, super().add_tokens(new_tokens, special_tokens))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """Save the tokenizer as a stock one with the same ids. This class reads its triggers back from the files.

        Args:
            save_directory: The folder to write to.
            *args: Transformers' other arguments.
            **kwargs: Transformers' other options.

        Returns:
            The paths of the files that were written.

        Example:
            >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
            >>> tokenizer.add_placeholder_tokens("<mine>", num_vec_per_token=3)
            >>> files = tokenizer.save_pretrained("saved")
            >>> list(MultiTokenCLIPTokenizer.from_pretrained("saved").token_map)
            ['<mine>']
        """
        return as_stock(self, compact=False)[0].save_pretrained(save_directory, *args, **kwargs)


class MultiTokenCLIPTokenizer(MultiTokenMixin, CLIPTokenizer):
    """A `CLIPTokenizer` in which one trigger stands for several tokens. It is safe to share between threads.

    It takes the arguments of `CLIPTokenizer`. The CLIP tokenizers of an attached pipeline have this class.

    Example:
        >>> tokenizer = MultiTokenCLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
        >>> tokenizer.add_placeholder_tokens("<cat-toy>", num_vec_per_token=4)
        >>> len(tokenizer("a <cat-toy>", add_special_tokens=False).input_ids)
        5
    """

    __module__ = "ti_loader.tokenizer"  # A saved model_index.json can name this module.


class MultiTokenT5Tokenizer(MultiTokenMixin, T5Tokenizer):
    """A `T5Tokenizer` that expands triggers."""

    __module__ = "ti_loader.tokenizer"


def adopt(tokenizer: TextTokenizer) -> MultiTokenMixin:
    """Make a stock tokenizer expand triggers, in place."""
    if not isinstance(tokenizer, MultiTokenMixin):
        _take_over(tokenizer)
        is_clip = isinstance(tokenizer, CLIPTokenizer)
        patches.change_class(tokenizer, MultiTokenCLIPTokenizer if is_clip else MultiTokenT5Tokenizer)
    return cast(MultiTokenMixin, tokenizer)


def _take_over(tokenizer: TextTokenizer) -> None:
    """Give a tokenizer a vocabulary, with the triggers that it was saved with."""
    own = Vocabulary()
    if note := tokenizer.init_kwargs.get(saved_tokens.STATE_KEY):
        backend, entries = saved_tokens.read(tokenizer.backend_tokenizer, note)
        patches.set_backend(tokenizer, backend)
        own.saved_note = tokenizer.init_kwargs.pop(saved_tokens.STATE_KEY)
        for entry in entries:
            own.add_placeholder(entry)
    vars(tokenizer)[ATTRIBUTE] = own


def as_stock(tokenizer: TextTokenizer, *, compact: bool) -> tuple[TextTokenizer, list[int]]:
    """A stock copy of the tokenizer, with the loaded triggers as added tokens, and the original's id for each id.

    With `compact`, the copy leaves out unused reserved tokens, so the later ids move down. Without it, no id changes.
    """
    with LOCK:
        entries = [entry for entry in Vocabulary.of(tokenizer).root.lexicon.entries.values() if entry.table_ids]
        reserve(tokenizer, max((max(entry.table_ids) + 1 for entry in entries), default=0))
        backend, note, ids = saved_tokens.write(tokenizer.backend_tokenizer, entries, compact=compact)
    stock = patches.shallow_twin(tokenizer, CLIPTokenizer if isinstance(tokenizer, CLIPTokenizer) else T5Tokenizer)
    patches.set_backend(stock, backend)
    stock.init_kwargs = tokenizer.init_kwargs | ({saved_tokens.STATE_KEY: note} if note["triggers"] else {})
    return stock, ids


def _id_of(token: str, own: Vocabulary) -> int | None:
    """The id of a reserved token, a trigger or a name like `trigger_1`, or None if the token is none of these."""
    if token.startswith(RESERVED) and (number := token[len(RESERVED) : -1]).isdecimal():
        return int(number) if own.owner(int(number)) else None
    trigger, _, suffix = token.rpartition("_")
    names = [(token, 0)] + ([(trigger, int(suffix))] if suffix.isdecimal() and len(suffix) < 5 and int(suffix) else [])
    with LOCK:
        for name, row in names:
            if (found := look_up(key_of(name), own.lexicons())) and row < len(found[1]):
                return own.ids_of(*found)[row]
    return None
