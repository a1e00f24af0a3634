"""The public methods that a pipeline gains, and `attach`, which adds them. The other modules do the work."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, Self, cast

from ti_loader.embedding import Embedding, Vectors
from ti_loader.errors import BadValueError
from ti_loader.pipeline import explaining, loading, patches, per_request, scopes, siblings, wrappers
from ti_loader.pipeline.diffusers_methods import DiffusersMethods
from ti_loader.pipeline.loading import LoadReport
from ti_loader.pipeline.slots import Slot, find_slots, require_slots
from ti_loader.prompts.explanation import Explanation
from ti_loader.registry import Registry
from ti_loader.registry.references import MAX_LOADED
from ti_loader.sources import SourceContents, Sources, read_sources

if TYPE_CHECKING:
    from boto3 import Session


class TextualInversionLoaderMixin(DiffusersMethods):
    """Textual inversion for any pipeline with CLIP or T5 text encoders. List it before or after the pipeline class.

    Example:
        >>> class Pipe(TextualInversionLoaderMixin, StableDiffusionPipeline): ...
        >>> pipe = Pipe.from_pretrained(model)
        >>> report = pipe.load_textual_inversion_embeddings({"<toy>": "s3://bucket/cat-toy.pt"})
        >>> image = pipe("a <toy> on a beach").images[0]
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrappers.install(cls)
        siblings.attach_future_siblings(_add_mixin)

    def load_textual_inversion_embeddings(
        self,
        embedding_path_dict_or_list: Sources,
        allow_replacement: bool = False,
        boto3_session: "Session | None" = None,
    ) -> LoadReport:
        """Load embeddings into every text encoder. If the call raises, the pipeline is unchanged.

        Args:
            embedding_path_dict_or_list: `{trigger: source}`, a list of sources, or one. A source is a file,
                a folder, an `s3://` key or prefix, `hf://owner/repo[/file]`, a file's bytes, a binary file, a tensor
                or an `Embedding`.
            allow_replacement: Accept a trigger that is already loaded or is a vocabulary word. The new embedding
                replaces the loaded one, or hides the word until it is unloaded.
            boto3_session: The session for S3. By default, boto3's usual settings apply.

        Returns:
            The triggers loaded, and the files of folders that were skipped, with the reasons.

        Raises:
            BadValueError: A named source is not an embedding, does not fit this model, or has a trigger that is taken.
            NotFoundError: A named source does not exist.
            AccessError: The store of a source refused the credentials.
            UnavailableError: The store of a source cannot be reached.

        Example:
            >>> report = pipe.load_textual_inversion_embeddings(["cat-toy.pt", "EasyNegative.safetensors"])
            >>> list(pipe.textual_inversions)
            ['cat-toy', 'EasyNegative']
        """
        slots = require_slots(self)
        reading = _read(slots, embedding_path_dict_or_list, boto3_session)
        return loading.load(slots, reading, replace=allow_replacement, shadow=allow_replacement)

    def add_textual_inversion_embedding(self, token: str, embedding: Vectors) -> None:
        """Load vectors that you have in memory. They replace any that are loaded under the same trigger.

        Args:
            token: The trigger.
            embedding: A `[D]` or `[N, D]` tensor, or a list or dict with one for each encoder.

        Raises:
            BadValueError: The vectors do not fit this model, or the trigger is a word of its vocabulary.

        Example:
            >>> pipe.add_textual_inversion_embedding("<blank>", torch.zeros(2, pipe.text_encoder.config.hidden_size))
        """
        vectors = (
            dict(zip(embedding.encoders, embedding.vectors, strict=True))
            if isinstance(embedding, Embedding)
            else embedding
        )
        reading = read_sources(Embedding(token, vectors))
        loading.load(require_slots(self), reading, replace=True, shadow=False, advice=loading.BY_TOKEN)

    def unload_textual_inversion_embeddings(self, tokens: str | Iterable[str] | None = None) -> None:
        """Unload embeddings, so that their triggers are text again. A call that is under way ends with the old vectors.

        Args:
            tokens: One trigger or several. By default, all.

        Raises:
            BadValueError: One of the triggers is not loaded. Then none is unloaded.

        Example:
            >>> report = pipe.load_textual_inversion_embeddings("cat-toy.pt")
            >>> pipe.unload_textual_inversion_embeddings("cat-toy")
        """
        loading.unload(require_slots(self), tokens)

    @property
    def textual_inversions(self) -> Mapping[str, Embedding]:
        """A read-only mapping of each loaded trigger to its `Embedding`.

        It includes the embeddings of the scopes that are open in this thread or task.

        Example:
            >>> report = pipe.load_textual_inversion_embeddings("cat-toy.pt")
            >>> pipe.textual_inversions["cat-toy"].encoders
            ('clip_l',)
        """
        return loading.LoadedEmbeddings(find_slots(self))

    def with_textual_inversions(
        self,
        sources: Sources | None = None,
        *,
        registry: Registry | None = None,
        allow_replacement: bool = False,
        boto3_session: "Session | None" = None,
    ) -> Self:
        """Make a pipeline for one request or one customer, whose embeddings no other pipeline sees.

        The new pipeline, a *tenant*, has this pipeline's class and models, and its own scheduler. The triggers that
        this pipeline has loaded work in it too. Any thread, executor or generator may use it, and its embeddings are
        freed along with it.

        Args:
            sources: Its embeddings, in any form that `load_textual_inversion_embeddings` takes. Their triggers hide
                loaded ones of the same name.
            registry: The registry for its references, such as `<name@3>`. By default, this pipeline's.
            allow_replacement: Accept a trigger that is a vocabulary word, and hide that word.
            boto3_session: The session for S3. By default, boto3's usual settings apply.

        Returns:
            The new pipeline. Making one copies no weights.

        Raises:
            TILoaderError: A source cannot be loaded, as in `load_textual_inversion_embeddings`.

        Example:
            >>> tenant = pipe.with_textual_inversions({"<mine>": "cat-toy.pt"})
            >>> image = tenant("a <mine> in the snow").images[0]
        """
        tenant = per_request.tenant_of(self, require_slots(self))
        slots = require_slots(tenant)
        if registry is not None:
            per_request.use_registry(slots, registry, MAX_LOADED)
        if sources is not None:
            loading.load(slots, _read(slots, sources, boto3_session), replace=True, shadow=allow_replacement)
        return tenant

    @contextmanager
    def textual_inversion_scope(
        self, sources: Sources, *, allow_replacement: bool = False, boto3_session: "Session | None" = None
    ) -> Iterator[LoadReport]:
        """Load embeddings for one `with` block, seen by this thread or asyncio task only.

        A scoped trigger hides a loaded one of the same name. A vocabulary word needs `allow_replacement`.
        A scope cannot be opened in a generator, and an executor's threads do not see it. For those, use
        `with_textual_inversions`.

        Args:
            sources: The embeddings, in any form that `load_textual_inversion_embeddings` takes.
            allow_replacement: Accept a trigger that is a vocabulary word, and hide that word.
            boto3_session: The session for S3. By default, boto3's usual settings apply.

        Yields:
            The triggers loaded, and the files of folders that were skipped.

        Raises:
            TILoaderError: A source cannot be loaded, or the block is in a generator.

        Example:
            >>> with pipe.textual_inversion_scope({"<mine>": "cat-toy.pt"}):
            ...     image = pipe("a <mine> in the snow").images[0]
        """
        scopes.refuse_generator()
        slots = require_slots(self)
        with per_request.scope(slots, _read(slots, sources, boto3_session), shadow=allow_replacement) as report:
            yield report

    def use_prompt_syntax(self, syntax: str | None) -> None:
        """Read weights and other markup in prompts as another tool does.

        Args:
            syntax: `"a1111"`, `"a1111-no-norm"`, `"comfy"`, `"plain"` to take every character literally, or `None`
                for diffusers' own reading.

        Raises:
            BadValueError: There is no such syntax, or this kind of pipeline cannot take weights.

        Example:
            >>> pipe.use_prompt_syntax("a1111")
            >>> image = pipe("a (red:1.3) fox", negative_prompt="(EasyNegative:0.8)").images[0]
        """
        explaining.use_syntax(self, syntax)

    def explain_prompt(self, prompt: str) -> Explanation:
        """Tell how a prompt would be read, without encoding it.

        Args:
            prompt: One prompt.

        Returns:
            The triggers that fire, the weights and the windows. Its `pinned` is the prompt with a version number in
            each registry reference.

        Raises:
            BadValueError: The chosen syntax refuses the prompt.
            NotFoundError: A reference is not in the registry.

        Example:
            >>> pipe.use_textual_inversion_registry(registry)
            >>> pipe.explain_prompt("a <cat-toy@prod> on a beach").pinned
            'a <cat-toy@2> on a beach'
        """
        return explaining.explain(self, prompt)

    def use_textual_inversion_registry(self, registry: Registry | None, *, max_loaded: int = MAX_LOADED) -> None:
        """Load `<name>`, `<name@3>` and `<name@prod>` from a registry when a prompt first uses them.

        Args:
            registry: The registry, or `None` to stop.
            max_loaded: How many versions stay loaded. The least recently used one is unloaded first.

        Raises:
            BadValueError: `registry` is not a `Registry`, or `max_loaded` is less than 1.

        Example:
            >>> pipe.use_textual_inversion_registry(registry)
            >>> image = pipe("a <cat-toy@prod> on a beach").images[0]
        """
        per_request.use_registry(require_slots(self), registry, max_loaded)

    def enable_onnx_text_encoder(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        dtype: str | None = None,
        device: str | None = None,
        cache_size: int = 64,
    ) -> None:
        """Run the CLIP encoders on ONNX Runtime. Embeddings can still be loaded and unloaded.

        Args:
            folder: An export of this pipeline. Without one, the pipeline is exported to the user's cache folder.
            dtype: `"float32"`, `"float16"` or `"int8"`. By default that of `folder`; without one, float16
                on CUDA and float32 on the CPU.
            device: `"cpu"`, `"cuda"` or `"cuda:N"`. By default, where the encoder runs now.
            cache_size: How many encoded windows are cached, so that a repeated text, such as a negative prompt, is
                not encoded again.

        Raises:
            BadValueError: The folder was exported from other weights, or in another dtype.
            TILoaderError: The export is damaged, or ONNX Runtime cannot run on the device.

        Example:
            >>> pipe.enable_onnx_text_encoder()
            >>> image = pipe("a red circle").images[0]
        """
        from ti_loader.onnx.pipeline import enable

        enable(self, folder, dtype=dtype, device=device, cache_size=cache_size)

    def disable_onnx_text_encoder(self) -> None:
        """Run the CLIP encoders on PyTorch again. If they do already, nothing changes.

        Example:
            >>> pipe.disable_onnx_text_encoder()
        """
        for slot in find_slots(self):
            patches.stand_down(slot.encoder)


def _read(slots: Sequence[Slot], sources: Sources, session: "Session | None") -> SourceContents:
    return read_sources(sources, boto3_session=session, two_files=any(slot.role.part == "clip_g" for slot in slots))


def _new_attached(base: type) -> object:
    """An empty instance of the attached form of `base`, for pickle to fill. That class cannot be imported by name."""
    return object.__new__(_attached_class(base))


@cache
def _attached_class(base: type) -> type:
    """A subclass of `base` with the same name and the mixin's methods. What a user's class overrides stays on top."""

    def reduce(pipe: object) -> tuple[object, ...]:
        return _new_attached, (base,), pipe.__getstate__()

    return type(
        base.__name__, (TextualInversionLoaderMixin, base), wrappers.overrides_in(base) | {"__reduce__": reduce}
    )


def _add_mixin(pipe: object) -> None:
    if not isinstance(pipe, TextualInversionLoaderMixin):
        patches.change_class(pipe, _attached_class(cast(type, type(pipe))))


def attach(pipeline: object) -> Any:
    """Give an existing pipeline the methods of `TextualInversionLoaderMixin`, in place, and return it.

    Every pipeline that shares a tokenizer with it, now or later, gets the methods too, such as one from `from_pipe`.

    Args:
        pipeline: A diffusers pipeline with a CLIP or T5 text encoder. One that has the methods is left as it is.

    Returns:
        The same object. Its class is now a subclass of both its old class and the mixin.

    Raises:
        BadValueError: The argument is not a pipeline, or has no tokenizer.

    Example:
        >>> pipe = attach(AutoPipelineForText2Image.from_pretrained(model))
    """
    if isinstance(pipeline, type) or not any(hasattr(pipeline, name) for name in ("tokenizer", "tokenizer_2")):
        raise BadValueError(f"attach takes a pipeline with a tokenizer, and this {type(pipeline).__name__} has none.")
    find_slots(pipeline)
    if not isinstance(pipeline, TextualInversionLoaderMixin):
        for pipe in (pipeline, *siblings.existing_siblings(pipeline)):
            _add_mixin(pipe)
    return pipeline
