"""One exported text encoder at work: windows in, any of its outputs out."""

import tempfile
from collections.abc import Hashable, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
import onnx
import safetensors.numpy

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx.accuracy import BOUNDS, check_range, relative_error
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.names import DATA_FILE, LEARNED, MODEL_FILE, PRECISE, PROBE_FILE
from ti_loader.onnx.running import variants
from ti_loader.onnx.running.capture import BATCHES, CapturedSession
from ti_loader.onnx.running.devices import Device
from ti_loader.onnx.running.session import Array, Arrays, Session
from ti_loader.threads.recent import Recent

PROBE_POSITIONS = slice(1, None, 10)
MAX_SESSIONS = 3  # Each holds its own copy of the weights.
_MAX_CACHED_OUTPUTS = 4
_NARROW = 128  # Below this width, waking another thread takes longer than the work that it would do.


class Window(NamedTuple):
    """One row of the graph's input. It owns its vectors, so a later unload changes nothing.

    Attributes:
        key: Equal for two windows only if they give the same results.
        ids: `[S]` ids. Each that is past the vocabulary stands for the next of the vectors.
        vectors: `[K, D]`, or None if no id is past the vocabulary.
        mask: An `[S]` attention mask, or None to attend to every position.
    """

    key: Hashable
    ids: Array
    vectors: Array | None = None
    mask: Array | None = None


class Wanted(NamedTuple):
    """A window, and the names of the outputs that are read for it."""

    window: Window
    names: tuple[str, ...]


class _Kind(NamedTuple):
    """A session's number of layers, or None for all; whether it takes a mask; and whether it is int8's fallback."""

    depth: int | None
    masked: bool
    precise: bool = False


class Runtime:
    """One text encoder of an export. It keeps the results of the last `cache_size` windows.

    Attributes:
        base: The first id past the vocabulary.
        outputs: The names of the graph's outputs.
    """

    def __init__(self, export: ExportFolder, name: str, device: Device, cache_size: int) -> None:
        if type(cache_size) is not int or cache_size < 0:
            raise BadValueError(f"cache_size is {cache_size!r}. Pass how many prompts' results to keep, or 0.")
        self.export, self.name, self.device = export, name, device
        self.base, self.dtype = export.manifest.models[name].base, export.manifest.dtype
        graph, probe = self.read(MODEL_FILE), self.read(PROBE_FILE)
        try:
            self.model, self._probe = onnx.load_from_string(graph), safetensors.numpy.load(probe)
            self.length: int = self._probe["input_ids"].shape[1]
        except Exception as error:  # Protobuf and safetensors have their own exceptions.
            raise TILoaderError(f"The export in {export.path / name} is damaged ({error}). Export again.") from error
        if self._probe[LEARNED].shape[1] < _NARROW:
            self.device = device._replace(threads=1)
        self.outputs = [output.name for output in self.model.graph.output]
        self._longest = export.manifest.models[name].longest
        self._precise = onnx.load_from_string(self.read(f"{PRECISE}/{MODEL_FILE}")) if self._longest else self.model
        self._spare: IO[bytes] | None = None  # A copy of the float32 graph's weights, in a file that has no name.
        self._fixed: _Kind | None = None
        self._sessions: Recent[Session] = Recent(MAX_SESSIONS)
        self._results: Recent[list[Array]] = Recent(cache_size)

    def __getstate__(self) -> dict[str, object]:
        """A copy has no sessions and no open file, and reads the export again."""
        return vars(self) | {"_spare": None}

    def read(self, file: str) -> bytes:
        return self.export.read(f"{self.name}/{file}")

    def fix(self, names: Sequence[str], weights: bytes, *, masked: bool) -> None:
        """Open the one session that all later runs use. It runs as deep as these outputs need.

        Then no caller can make this runtime read the export, reload its weights or capture a CUDA graph.
        """
        self._fixed = _Kind(variants.depth_for(names, self.outputs), masked)
        self._sessions.put(self._fixed, self._open(self._fixed, weights))
        if self._longest:  # These are seldom needed, so they wait on disk.
            self._spare = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as this object.
            self._spare.write(self.read(f"{PRECISE}/{DATA_FILE}"))

    def _weights(self, precise: bool) -> bytes:
        if precise and self._spare:
            self._spare.seek(0)
            return self._spare.read()
        return self.read(f"{PRECISE}/{DATA_FILE}" if precise else DATA_FILE)

    def session(self, names: Sequence[str], *, masked: bool = False, precise: bool = False) -> Session:
        """On the CPU, a session that runs no further than these outputs need. On CUDA, one serves every depth."""
        usual = self._fixed or _Kind(
            variants.depth_for(names, self.outputs) if self.device.kind == "cpu" else None, masked
        )
        kind = _Kind(usual.depth, usual.masked, precise)
        return self._sessions.fetched(kind, lambda _: self._open(kind, self._weights(precise)))

    def run(self, wanted: Sequence[Wanted]) -> tuple[list[list[Array]], int]:
        """Each window's outputs, which must not be written to, and how many windows had to be computed."""
        keys = [(window.key, names) for window, names in wanted]
        known = {key: found for key in keys if (found := self._results.get(key))} if self._results.capacity else {}
        missing = {key: item for key, item in zip(keys, wanted, strict=True) if key not in known}
        groups: dict[bool, list[tuple[tuple[Hashable, tuple[str, ...]], Wanted]]] = {}
        for key, item in missing.items():
            groups.setdefault(self._needs_precision(item.window), []).append((key, item))
        size = BATCHES[-1]
        batches = [(precise, own[at : at + size]) for precise, own in groups.items() for at in range(0, len(own), size)]
        for precise, some in batches:
            every = list(dict.fromkeys(name for _, item in some for name in item.names))
            computed = self._compute([item.window for _, item in some], every, precise)
            for row, (key, item) in enumerate(some):
                known[key] = [computed[name][row] for name in item.names]
                if self._results.capacity and len(item.names) <= _MAX_CACHED_OUTPUTS:
                    self._results.put(key, [value.copy() for value in known[key]])  # A view would keep the batch.
        return [known[key] for key in keys], len(missing)

    def _needs_precision(self, window: Window) -> bool:
        if not self._longest or window.vectors is None:
            return False
        return bool(np.linalg.norm(window.vectors, axis=1).max() > self._longest)

    def _compute(self, windows: Sequence[Window], names: Sequence[str], precise: bool) -> Arrays:
        ids = np.array([window.ids for window in windows])
        inputs = {"input_ids": ids, LEARNED: self._probe[LEARNED][-1:]}
        if vectors := [window.vectors for window in windows if window.vectors is not None]:
            inputs[LEARNED] = np.concatenate(vectors)
            if self.dtype == "float16" and inputs[LEARNED].dtype != np.float16:
                check_range(float(np.abs(inputs[LEARNED]).max()), self.dtype)
            ids[ids >= self.base] = np.arange(self.base, self.base + len(inputs[LEARNED]))
        session = self.session(names, masked=any(window.mask is not None for window in windows), precise=precise)
        if variants.MASK in session.inputs:
            whole = np.ones(ids.shape[1])
            inputs[variants.MASK] = np.array([whole if w.mask is None else w.mask for w in windows], np.int32)
        return session.run(inputs, names)

    def _open(self, kind: _Kind, weights: bytes) -> Session:
        model = variants.edited(self._precise if kind.precise else self.model, depth=kind.depth, masked=kind.masked)
        if self.device.kind == "cuda":
            session: Session = CapturedSession(model, weights, self.device, self._probe_inputs(kind.masked))
        else:
            session = Session(variants.with_plain_norms(model), weights, self.device)
        self.check(session)  # The export was measured on another device, perhaps.
        return session

    def _probe_inputs(self, masked: bool) -> Arrays:
        inputs = {name: self._probe[name] for name in ("input_ids", LEARNED)}
        return inputs | {variants.MASK: np.ones((1, self.length), np.int32)} if masked else inputs

    def check(self, session: Session) -> None:
        """Raise unless the session gives what PyTorch gave for the export's probe."""
        found = session.run(self._probe_inputs(variants.MASK in session.inputs), list(session.shapes))
        if (error := relative_error(sampled(found), self._probe)) > 2 * BOUNDS[self.dtype]:
            raise TILoaderError(
                f"On {self.device} the export in {self.export.path / self.name} is off by {error:.2g} from what "
                f"PyTorch gave. Its files are damaged or were replaced, or {self.dtype} is too coarse on this device. "
                "Export again."
            )


def sampled(outputs: Mapping[str, Array]) -> Arrays:
    """The part of the first prompt's outputs that a probe file keeps."""
    return {name: (v[:1, PROBE_POSITIONS] if v.ndim == 3 else v[:1]).copy() for name, v in outputs.items()}
