"""Runs windows through one exported text encoder, in batches and with a cache of recent results."""

import tempfile
from collections.abc import Hashable, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
import onnx
import safetensors.numpy

from ti_loader.arrays import Array
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx.accuracy import BOUNDS, check_range, relative_error
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.names import DATA_FILE, LEARNED, MODEL_FILE, PRECISE, PROBE_FILE
from ti_loader.onnx.running import variants
from ti_loader.onnx.running.capture import BATCHES, CapturedSession
from ti_loader.onnx.running.devices import Device
from ti_loader.onnx.running.session import Arrays, GraphSession
from ti_loader.threads.recent import Recent

PROBE_POSITIONS = slice(1, None, 10)  # The positions whose outputs a probe file keeps.
MAX_SESSIONS = 3  # Each holds its own copy of the weights.
_MAX_CACHED_OUTPUTS = 4  # A window that is asked for more outputs than this is not cached.
_NARROW = 128  # Below this width, waking another thread takes longer than the work that it would do.


class WindowInput(NamedTuple):
    """One window as the graph takes it. It owns its vectors, so a later unload changes nothing.

    Attributes:
        key: Its key in the cache. It is equal for two windows only if they give the same results.
        ids: `[S]` token ids. The first that is past the vocabulary stands for the first of the vectors, and so on.
        vectors: The `[K, D]` learned vectors, or None if no id is past the vocabulary.
        mask: An `[S]` attention mask, or None to attend to every position.
    """

    key: Hashable
    ids: Array
    vectors: Array | None = None
    mask: Array | None = None


class WindowRequest(NamedTuple):
    """A window, and the names of the outputs that are read for it."""

    window: WindowInput
    names: tuple[str, ...]


class _SessionKey(NamedTuple):
    """Which variant of the graph a session runs.

    Attributes:
        depth: How many layers it has, or None for all.
        masked: Whether it takes an attention mask.
        precise: Whether it is the float32 graph of an int8 export.
    """

    depth: int | None
    masked: bool
    precise: bool = False


class WindowRunner:
    """Computes any outputs of one exported encoder, and keeps the results of the last `cache_size` windows.

    Attributes:
        base: The first id past the vocabulary.
        length: How many positions a window has at most.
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
        self._precise_weights: IO[bytes] | None = None  # The float32 graph's weights, in a file that has no name.
        self._only_key: _SessionKey | None = None
        self._sessions: Recent[GraphSession] = Recent(MAX_SESSIONS)
        self._results: Recent[list[Array]] = Recent(cache_size)

    def __getstate__(self) -> dict[str, object]:
        """A copy has no sessions and no open file, and reads the export again."""
        return vars(self) | {"_precise_weights": None}

    def read(self, file: str) -> bytes:
        """Return the checked bytes of a file in this encoder's subfolder."""
        return self.export.read(f"{self.name}/{file}")

    def open_only_session(self, names: Sequence[str], weights: bytes, *, masked: bool) -> None:
        """Open the one session that all later runs use, with as many layers as the named outputs need.

        After this, no request can make the runner read the export's folder, reload these weights or capture a CUDA
        graph.
        """
        self._only_key = _SessionKey(variants.depth_for(names, self.outputs), masked)
        self._sessions.put(self._only_key, self._open(self._only_key, weights))
        if self._longest:  # The float32 graph's weights are seldom needed, so they wait on disk.
            self._precise_weights = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as this object.
            self._precise_weights.write(self.read(f"{PRECISE}/{DATA_FILE}"))

    def _weights(self, precise: bool) -> bytes:
        if precise and self._precise_weights:
            self._precise_weights.seek(0)
            return self._precise_weights.read()
        return self.read(f"{PRECISE}/{DATA_FILE}" if precise else DATA_FILE)

    def session(self, names: Sequence[str], *, masked: bool = False, precise: bool = False) -> GraphSession:
        """Return a session that gives the named outputs, and open it if need be.

        On the CPU it has no more layers than those outputs need. On CUDA, one session serves every depth.
        """
        usual = self._only_key or _SessionKey(
            variants.depth_for(names, self.outputs) if self.device.kind == "cpu" else None, masked
        )
        key = _SessionKey(usual.depth, usual.masked, precise)
        return self._sessions.fetched(key, lambda _: self._open(key, self._weights(precise)))

    def run(self, wanted: Sequence[WindowRequest]) -> tuple[list[list[Array]], int]:
        """Return each window's outputs, which must not be written to, and how many windows were not in the cache."""
        keys = [(window.key, names) for window, names in wanted]
        known = {key: found for key in keys if (found := self._results.get(key))} if self._results.capacity else {}
        missing = {key: item for key, item in zip(keys, wanted, strict=True) if key not in known}
        groups: dict[bool, list[tuple[tuple[Hashable, tuple[str, ...]], WindowRequest]]] = {}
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

    def _needs_precision(self, window: WindowInput) -> bool:
        """Whether the window has a vector that is too long for the int8 graph."""
        if not self._longest or window.vectors is None:
            return False
        return bool(np.linalg.norm(window.vectors, axis=1).max() > self._longest)

    def _compute(self, windows: Sequence[WindowInput], names: Sequence[str], precise: bool) -> Arrays:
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

    def _open(self, key: _SessionKey, weights: bytes) -> GraphSession:
        model = variants.edited(self._precise if key.precise else self.model, depth=key.depth, masked=key.masked)
        if self.device.kind == "cuda":
            session: GraphSession = CapturedSession(model, weights, self.device, self._probe_inputs(key.masked))
        else:
            session = GraphSession(variants.with_plain_norms(model), weights, self.device)
        self.check(session)  # The export may have been measured on another kind of device.
        return session

    def _probe_inputs(self, masked: bool) -> Arrays:
        inputs = {name: self._probe[name] for name in ("input_ids", LEARNED)}
        return inputs | {variants.MASK: np.ones((1, self.length), np.int32)} if masked else inputs

    def check(self, session: GraphSession) -> None:
        """Raise unless the session gives what PyTorch gave for the probe, a prompt that was saved at export."""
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
