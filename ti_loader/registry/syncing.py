"""Mirrors a registry into a folder, such as the `embeddings` folder of A1111 or ComfyUI.

A sync only replaces or removes files that a sync wrote. It knows those from the ledgers that `ledgers` describes.
"""

import copy
import hashlib
import os
import stat
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ti_loader.errors import NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout, ledgers, surveys
from ti_loader.registry.names import LATEST
from ti_loader.registry.reader import stored_blob
from ti_loader.registry.record import Record
from ti_loader.registry.record_cache import RecordCache
from ti_loader.registry.values import SyncReport
from ti_loader.storage.folder import locked, refusals, status_of, write_file
from ti_loader.threads.parallel import each

HIDDEN = ".ti_loader"
SUFFIX = ".safetensors"


@dataclass(frozen=True)
class _WantedFile:
    """The version of a name that the mirror should hold, with the name and the digest of its file."""

    record: Record
    number: int
    file: str
    digest: str


def sync(records: RecordCache, namespace: str | None, folder: Path, alias: str | None, *, force: bool) -> SyncReport:
    """Bring a folder up to date, under a lock that keeps other syncs out, and warn of the names that were skipped."""
    tags = surveys.tags(records, namespace)
    with locked(folder / HIDDEN / "lock", records.timeout_seconds):
        for leftover in (folder / HIDDEN).glob("*.part"):
            with refusals("remove", leftover):
                leftover.unlink()
        report = _Mirror(records, namespace, folder, alias or LATEST, force).update(tags)
    if report.skipped:
        reasons = [*report.skipped.values()][:10] + ["..."] * (len(report.skipped) > 10)
        warnings.warn("\n  ".join([f"Skipped {len(report.skipped)} name(s):", *reasons]), stacklevel=3)
    return report


class _Mirror:
    """One run of a sync. `entries` is its own ledger, and `others` holds the folder's other ledgers by file stem."""

    def __init__(self, records: RecordCache, namespace: str | None, folder: Path, selector: str, force: bool) -> None:
        self.records, self.namespace, self.store = records, namespace, records.store(namespace)
        self.folder, self.selector, self.force = folder, selector, force
        self.stem = ledgers.stem_of(records.root, namespace)
        self.others = {path.stem: ledgers.read(path) for path in (folder / HIDDEN).glob("*.json")}
        self.entries = self.others.pop(self.stem, {})
        self.report = SyncReport([], [], [], {})

    def _partial(self) -> Path:
        return self.folder / HIDDEN / f"{uuid.uuid4().hex}.part"

    def _write_ledger(self) -> None:
        write_file(self.folder / HIDDEN / f"{self.stem}.json", ledgers.to_bytes(self.entries), partial=self._partial())

    def _state(self, tag: str, files: Iterable[str]) -> str:
        """Describe a name's record and files as they are now, for comparison with `MirroredName.done`."""
        parts = [self.selector, tag]
        for file in files:
            with suppress(OSError):  # The state then differs, so the name is looked at again, and fails alone.
                status = os.lstat(os.path.join(self.folder, file))
                parts.append(f"{status.st_size}-{status.st_mtime_ns}")
        return " ".join(parts)

    def update(self, tags: dict[str, str]) -> SyncReport:
        """Mirror the names whose record or file has changed. `tags` has the store's tag for every name."""
        self._inherit(tags)
        changed = []
        for name in sorted(tags.keys() | self.entries.keys()):
            entry = self.entries.setdefault(name, ledgers.MirroredName())
            if name not in tags or entry.done != self._state(tags[name], entry.files):
                changed.append(name)
                entry.done = ""
            elif entry.files:
                self.report.unchanged.append(name)
        if changed:
            plan = dict(zip(changed, each(self._plan, changed, label="Reading"), strict=True))
            self._write_ledger()  # First, or after a kill a new file would pass for the user's.
            try:
                each(lambda name: self._apply(name, plan[name], tags.get(name, "")), changed, label="Syncing")
            finally:
                self.entries = {name: entry for name, entry in self.entries.items() if name in tags or entry.files}
                self._write_ledger()
        for names in (self.report.written, self.report.removed, self.report.unchanged):
            names.sort()
        for name in sorted(self.report.skipped):  # The threads added these in any order.
            self.report.skipped[name] = self.report.skipped.pop(name)
        return self.report

    def _inherit(self, tags: dict[str, str]) -> None:
        """Take over the names that another ledger has mirrored from identical records, before the registry moved."""
        same = {
            name: copy.deepcopy(entry)
            for ledger in self.others.values()
            for name, entry in ledger.items()
            if name in tags and name not in self.entries and entry.done == self._state(tags[name], entry.files)
        }
        if same:
            self.entries |= same
            self._write_ledger()

    def _plan(self, name: str) -> _WantedFile | None:
        """Remove the files that a name must no longer have, and return the one that it needs, if any."""
        entry, wanted = self.entries[name], None
        try:
            record = self.records.current(layout.Address(self.namespace, name)).record
            with suppress(NotFoundError):
                if record and (version := record.select(self.selector)):
                    wanted = _WantedFile(record, version.version, record.spelling() + SUFFIX, version.digest)
            left = self._take_over(record, wanted) if record else []
            # An older version stays until the new one replaces it, unless it was purged.
            self._remove(name, wanted.file if wanted else "", wanted.record.digests() if wanted else set())
            if left:
                raise _from_another_sync(self.folder / left[0], "If it moved, that file is outdated: sync with force.")
            if wanted and (self.force or wanted.file in entry.files or self._is_free(wanted.file)):
                entry.files.setdefault(wanted.file, []).append(wanted.digest)
        except UnavailableError:
            raise
        except (TILoaderError, OSError) as error:
            self.report.skipped[name] = str(error)
            return None
        return wanted

    def _is_free(self, file: str) -> bool:
        """Whether nothing in the folder has this name, not even a broken link."""
        return status_of(self.folder / file, follow_symlinks=False) is None

    def _written_by_others(self, name: str) -> Iterator[tuple[str, str, str]]:
        """Yield `(ledger, file, digest)` for each file of this name that is still as another sync wrote it."""
        for stem, ledger in self.others.items():
            for file, digests in ledger[name].files.items() if name in ledger else ():
                if (digest := _digest(self.folder / file)) in digests:
                    yield stem, file, digest

    def _take_over(self, record: Record, wanted: _WantedFile | None) -> list[str]:
        """Adopt the files that this registry may have synced before it moved, and return those that need `force`.

        A purge removes a version's digest from the record. So after one, any file of that name from another registry's
        ledger may hold the purged vectors.
        """
        entry, left = self.entries[record.name], []
        for stem, file, digest in self._written_by_others(record.name):
            is_same = wanted is not None and (file, digest) == (wanted.file, wanted.digest)
            is_sibling = stem.partition("-")[0] == self.stem.partition("-")[0]
            may_be_ours = not is_sibling and (record.purges > 0 or digest in record.digests())
            if is_same or (may_be_ours and self.force):
                entry.files.setdefault(file, []).append(digest)
            elif may_be_ours and digest not in entry.files.get(file, ()):
                left.append(file)
        return left

    def _remove(self, name: str, kept_file: str, kept_digests: set[str]) -> None:
        """Remove the files that a sync wrote for a name, except `kept_file` while it has one of `kept_digests`."""
        entry = self.entries[name]
        for file, digests in list(entry.files.items()):
            digest = _digest(self.folder / file)
            if digest in digests and file == kept_file and digest in kept_digests:
                entry.files[file] = [digest]
                continue
            if digest in digests:
                (self.folder / file).unlink()
                self.report.removed.extend([] if kept_file else [name])
            del entry.files[file]

    def _apply(self, name: str, wanted: _WantedFile | None, tag: str) -> None:
        """Write a name's file if it needs one, and record the name as done or as skipped."""
        entry = self.entries[name]
        if name in self.report.skipped:
            return
        try:
            if wanted:
                self._place(name, wanted)
        except UnavailableError:
            raise
        except (TILoaderError, OSError) as error:
            self.report.skipped[name] = str(error)
        else:
            entry.done = self._state(tag, [wanted.file] if wanted else [])

    def _place(self, name: str, wanted: _WantedFile) -> None:
        entry, path = self.entries[name], self.folder / wanted.file
        if _digest(path, through_links=True) == wanted.digest:
            self.report.unchanged.append(name)
        else:
            check = partial(self._refuse_unless_ours, name, wanted.file)
            check()  # It runs again just before the rename, since the user may save one during the download.
            write_file(
                path, stored_blob(self.store, wanted.record, wanted.number), partial=self._partial(), check=check
            )
            self.report.written.append(name)
        if wanted.file in entry.files:
            entry.files[wanted.file] = [wanted.digest]

    def _refuse_unless_ours(self, name: str, file: str) -> None:
        path, ours = self.folder / file, self.entries[name].files.get(file)
        if self.force or (ours and _digest(path) in ("", *ours)):
            return
        if any(theirs == file for _, theirs, _ in self._written_by_others(name)):
            raise _from_another_sync(path, "Use another folder, or sync with force.")
        raise TILoaderError(f"{path} was not written by a sync, or was changed since. Move it, or sync with force.")


def _digest(path: Path, *, through_links: bool = False) -> str:
    """Return a file's SHA-256, or an empty text if nothing is there.

    A sync writes only plain files, so a link or a folder gets a text that matches no digest.
    """
    if not (status := status_of(path, follow_symlinks=False)):
        return ""
    if not stat.S_ISREG(status.st_mode) and not (through_links and path.is_file()):
        return "no plain file"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _from_another_sync(path: Path, remedy: str) -> TILoaderError:
    return TILoaderError(
        f"{path} was written by a sync of another registry or namespace, or of this one before it moved. {remedy}"
    )
