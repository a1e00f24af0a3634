"""A gallery of exhibits: its page, and the pictures that the page waits for."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ti_loader.errors import AccessError, BadValueError, NotFoundError
from ti_loader.formats.refusals import Kind
from ti_loader.gallery import pictures
from ti_loader.gallery.cards import card_of
from ti_loader.gallery.duplicates import find_duplicates
from ti_loader.gallery.exhibits import Exhibit
from ti_loader.gallery.fitting import families_of, misfit, nearest_words
from ti_loader.gallery.page import Card, Group, Picture, Problem, write_page
from ti_loader.threads.parallel import each

if TYPE_CHECKING:
    from ti_loader.gallery.drawing import Job, Painter

# For each kind of duplicate, its group's heading and its cards' badge.
_DUPLICATES = {
    "exact": ("Exact copies", "exact copy"),
    "precision": ("The same vectors at another precision", "other precision"),
    "near": ("Nearly the same vectors", "near copy"),
}


class Gallery:
    """Exhibits on their way to a folder. Each is known by its place in the list.

    The page names every picture before any is drawn. So it is whole whenever drawing stops, and shows what is there.
    """

    def __init__(self, folder: Path, exhibits: Sequence[Exhibit], problems: Sequence[Problem]) -> None:
        self.folder, self.exhibits, self.problems = folder, exhibits, list(problems)
        self.duplicates = find_duplicates([exhibit.embedding for exhibit in exhibits])
        self._models = [families_of(exhibit.embedding) for exhibit in exhibits]
        self._nearest: list[list[list[str]] | None] = [None] * len(exhibits)
        self._jobs: dict[int, list[Job]] = {}
        self._previews: dict[int, Picture] = {}
        self._notes: dict[int, str] = {}

    def plan(self, painter: "Painter", model_name: str, negatives: Collection[int]) -> None:
        """Choose the pictures that a model will draw. Exhibits that it does not take are listed with the reason."""
        sockets = [slot.socket for slot in painter.slots]
        for index, exhibit in enumerate(self.exhibits):
            if reason := misfit(exhibit.embedding, sockets):
                fits = f" It fits {', '.join(self._models[index])}." * bool(self._models[index])
                self._report(index, "Made for another model", Kind.OTHER_MODEL.value, reason + fits)
            else:
                self._jobs[index] = painter.jobs_for(exhibit, negative=index in negatives)
                self._models[index] = self._models[index] or [model_name]
        found = nearest_words([self.exhibits[index].embedding for index in self._jobs], painter.slots)
        for index, words in zip(self._jobs, found, strict=True):
            self._nearest[index] = words

    def copy_previews(self) -> None:
        """Give each exhibit that will not be drawn the preview that lies beside its file."""
        # The embeddings of one file share a preview, which only one thread may read.
        wanted = {index: e.preview for index, e in enumerate(self.exhibits) if e.preview and index not in self._jobs}
        blobs = list(dict.fromkeys(wanted.values()))

        def copy(place: int) -> str | Exception:
            try:
                return pictures.copy_preview(blobs[place], self.folder)
            except (BadValueError, NotFoundError, AccessError) as error:
                return error

        results = dict(zip(blobs, each(copy, range(len(blobs)), label="Previews"), strict=True))
        for index, blob in wanted.items():
            if isinstance(result := results[blob], str):
                self._previews[index] = Picture(result, "preview", blob.name)
            else:
                reason = str(result).replace(blob.location, blob.name)
                self._report(index, "Its preview cannot be read", "with a preview that cannot be read", reason)

    def draw(self, painter: "Painter") -> int:
        """Draw what is missing, and return how many pictures that was. Write the page again afterwards."""
        drawn = 0
        for job, error in painter.draw([job for jobs in self._jobs.values() for job in jobs], self.folder):
            if error is None:
                drawn += 1
                continue
            for index, jobs in list(self._jobs.items()):
                if any(own.picture.file == job.picture.file for own in jobs):
                    del self._jobs[index]
                    reason = str(error).replace(job.trigger, self.exhibits[index].trigger)
                    self._report(index, "It could not be drawn", "that could not be drawn", reason)
        return drawn

    def _report(self, index: int, note: str, kind: str, reason: str) -> None:
        self._notes.setdefault(index, note)
        self.problems.append(Problem(self.exhibits[index].name, kind, reason))

    def _pictures(self, index: int) -> list[Picture]:
        if index in self._previews:
            return [self._previews[index]]
        return [job.picture for job in self._jobs.get(index, ())]

    def write(self, title: str, summary: str, *, force: bool = False) -> Path:
        """Write the page. Cards that the model does not draw come last."""
        badges: dict[int, list[str]] = {}
        for group in self.duplicates:
            for index in group.members:
                badges.setdefault(index, []).append(_DUPLICATES[group.kind][1])
        order = sorted(range(len(self.exhibits)), key=lambda index: index not in self._jobs)
        places = {index: place for place, index in enumerate(order)}
        cards = [self._card(index, badges.get(index, [])) for index in order]
        groups = [Group(_DUPLICATES[g.kind][0], [places[index] for index in g.members]) for g in self.duplicates]
        return write_page(
            self.folder, title, cards, summary=summary, groups=groups, problems=self.problems, force=force
        )

    def _card(self, index: int, badges: Sequence[str]) -> Card:
        return card_of(
            self.exhibits[index],
            self._pictures(index),
            models=self._models[index],
            nearest=self._nearest[index],
            badges=badges,
            note=self._notes.get(index, "No preview"),
        )

    def prune(self) -> None:
        """Remove the pictures of earlier runs that the page does not show."""
        shown = {picture.file for index in range(len(self.exhibits)) for picture in self._pictures(index)}
        pictures.prune(self.folder, shown)
