"""Keeps named, versioned embeddings in S3 or a folder.

Each name has one *record*, a JSON object that lists its versions, its aliases and its log. Each version has one
safetensors file, which the code calls a *blob*. A *reference* is a name with a *selector*, which is a version number,
an alias or `latest`. To *purge* is to erase for good, while to *delete* only hides a name.

- `registry` has the public methods, and `values` what they return. `references` serves references in prompts.
- `layout` says where things are stored, `record` what a record holds, and `names` which names are valid.
- `reader` resolves references and downloads files, through `record_cache`, `disk_cache` and `memory_caches`.
- `writer` changes a record, on behalf of `publishing` and `purging`.
- `syncing` mirrors a registry into a folder, and `surveys` lists and verifies one.
"""

from ti_loader.registry.registry import Registry
from ti_loader.registry.values import Event, PublishReport, SyncReport, Version

__all__ = ["Event", "PublishReport", "Registry", "SyncReport", "Version"]
