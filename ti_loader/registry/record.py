"""The one object that holds all that is known of a name."""

import json
import re
from dataclasses import dataclass, field, replace

from ti_loader.errors import NotFoundError, TILoaderError, check_format
from ti_loader.registry.names import LATEST

FORMAT = 1


@dataclass(frozen=True)
class Version:
    """One published version of a name. Only its aliases ever change.

    Attributes:
        digest: The SHA-256 of the stored safetensors file.
        vectors_digest: `Embedding.digest`, which does not depend on the file.
        shapes: `(N, D)` for each encoder.
        time: When it was published, in UTC, as ISO 8601.
        origin: The source that it was read from.
    """

    name: str
    version: int
    digest: str
    vectors_digest: str
    size: int
    shapes: tuple[tuple[int, ...], ...]
    time: str
    origin: str | None
    description: str | None
    aliases: tuple[str, ...] = ()

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"


@dataclass
class Record:
    """A name's versions and aliases.

    `operations` gives the result of each change by its id, so a writer whose reply was lost can tell that it
    succeeded. It only grows, so no state of a record, and no ETag, ever comes back.
    """

    name: str
    versions: list[Version] = field(default_factory=list)
    aliases: dict[str, int] = field(default_factory=dict)
    deleted: bool = False
    operations: dict[str, int] = field(default_factory=dict)

    def select(self, selector: int | str) -> Version:
        if self.deleted:
            raise NotFoundError(f"{self.name!r} was deleted. `ti-loader delete --undo {self.name}` restores it.")
        number = len(self.versions) if selector == LATEST else self.aliases.get(str(selector), selector)
        if not isinstance(number, int) or not 1 <= number <= len(self.versions):
            raise NotFoundError(
                f"{self.name!r} has no {'version' if isinstance(number, int) else 'alias'} {selector!r}. It has "
                f"versions 1 to {len(self.versions)}, and aliases: {', '.join(self.aliases) or 'none'}."
            )
        return self.versions[number - 1]

    def to_bytes(self) -> bytes:
        derived = ("name", "aliases")
        versions = [{k: v for k, v in vars(version).items() if k not in derived} for version in self.versions]
        return json.dumps({"format": FORMAT} | vars(self) | {"versions": versions}).encode()

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Record":
        subject = f"The registry's record of {name!r}"
        try:
            fields = json.loads(data)
            check_format(subject, fields.pop("format"), FORMAT)
            versions = [
                Version(name, **item | {"shapes": tuple(map(tuple, item["shapes"]))}) for item in fields["versions"]
            ]
            record = cls(**fields | {"versions": versions})
            for alias, number in record.aliases.items():
                versions[number - 1] = replace(versions[number - 1], aliases=(*versions[number - 1].aliases, alias))
            in_order = [version.version for version in versions] == list(range(1, len(versions) + 1))
            if record.name != name or not in_order or not all(_DIGEST.fullmatch(v.digest) for v in versions):
                raise ValueError("its name, numbers or digests are wrong")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TILoaderError(f"{subject} is damaged ({error}). Restore it from a backup.") from error
        return record


_DIGEST = re.compile("[0-9a-f]{64}")


def blob_key(digest: str) -> str:
    return f"blobs/sha256/{digest}"
