"""Asks a running `ti-loader serve` to encode prompts."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import urllib3

from ti_loader.arrays import as_tensor
from ti_loader.errors import BadValueError, UnavailableError
from ti_loader.formats.tensor_file import TensorFile
from ti_loader.serving import protocol

if TYPE_CHECKING:
    import torch


class EncodedPrompts(dict[str, "torch.Tensor"]):
    """The server's answer: a dict of keyword arguments for `pipe(**...)`.

    Attributes:
        versions: The version that each registry reference in the prompts stood for.

    Example:
        >>> encoded = Client("http://127.0.0.1:8000")("a <cat-toy@prod> on a beach")
        >>> sorted(encoded), encoded.versions
        (['negative_prompt_embeds', 'prompt_embeds'], {'cat-toy@prod': 2})
    """

    versions: dict[str, int]


class Client:
    """A client of `ti-loader serve`. Call it to encode prompts. Threads can share one.

    Args:
        url: The server's address.
        api_key: The key to send. By default, the value of `TI_LOADER_API_KEY`.
        timeout: Seconds to wait for a reply.

    Raises:
        BadValueError: The key holds a control character.

    Example:
        >>> encode = Client("http://127.0.0.1:8000")
        >>> image = pipe(**encode("a <cat-toy@prod> on a beach", "blurry")).images[0]
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", *, api_key: str | None = None, timeout: float = 60) -> None:
        key = (api_key or os.environ.get(protocol.KEY_VARIABLE, "")).strip()
        if not key.isprintable():
            raise BadValueError("The API key holds a line break or another control character. Check how it was read.")
        self.url = url.rstrip("/")
        # Encoding changes nothing, so a request that met a closing connection can be sent again.
        retries = urllib3.Retry(1, redirect=False, allowed_methods=None, respect_retry_after_header=False)
        headers = {protocol.KEY_HEADER: key.encode().decode("latin-1")} if key else {}
        self._pool = urllib3.PoolManager(headers=headers, maxsize=64, timeout=timeout, retries=retries)

    def __call__(
        self,
        prompt: str | Sequence[str],
        negative_prompt: str | Sequence[str] | None = None,
        *,
        clip_skip: int | None = None,
        syntax: str | None = None,
    ) -> EncodedPrompts:
        """Ask the server to encode prompts.

        Args:
            prompt: A text, or a list of them.
            negative_prompt: One for all the prompts, or one for each.
            clip_skip: As in diffusers.
            syntax: How to read weights. By default, the server's `--syntax` applies.

        Returns:
            Keyword arguments for `pipe(...)`, on the CPU and in the export's dtype.

        Raises:
            BadValueError: The server refused the request.
            AccessError: The API key is missing or wrong.
            NotFoundError: A reference is not in the registry.
            UnavailableError: The server or its registry cannot be reached, or is overloaded.

        Example:
            >>> Client("http://127.0.0.1:8000")("a (<cat-toy@prod>:1.2)", syntax="a1111").versions
            {'cat-toy@prod': 2}
        """
        fields = {"prompt": prompt, "negative_prompt": negative_prompt, "clip_skip": clip_skip}
        fields |= {} if syntax is None else {"syntax": syntax}
        try:
            reply = self._pool.request("POST", self.url + protocol.PATH, body=json.dumps(fields).encode())
        except urllib3.exceptions.HTTPError as error:
            raise UnavailableError(f"Cannot reach the server at {self.url}: {error}") from error
        if reply.status != 200:
            message = reply.data[:200].decode(errors="replace")
            with suppress(ValueError, LookupError, TypeError):
                message = reply.json()["detail"]
            raise protocol.error_of(reply.status, message)
        file = TensorFile(lambda start, end: reply.data[start:end], len(reply.data))
        encoded = EncodedPrompts({name: as_tensor(array) for name, array in file.items()})
        encoded.versions = json.loads(file.metadata[protocol.VERSIONS_KEY])
        return encoded
