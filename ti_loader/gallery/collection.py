"""Puts a gallery together: it chooses each embedding's pictures, has them drawn, and writes the page.

An *exhibit* is one embedding with what the gallery shows beside it, such as its title, description and preview.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ti_loader.errors import AccessError, BadValueError, NotFoundError
from ti_loader.formats.refusals import RefusalKind
from ti_loader.gallery import pictures
from ti_loader.gallery.cards import card_of
from ti_loader.gallery.duplicates import find_duplicates
from ti_loader.gallery.exhibits import Exhibit
from ti_loader.gallery.fitting import families_of, misfit, nearest_words
from ti_loader.gallery.page import Card, Group, Picture, Problem, write_page
from ti_loader.threads.parallel import each

if TYPE_CHECKING:
    from ti_loader.gallery.drawing import Painter, PlannedPicture

# For each kind of duplicate, its group's heading and its cards' badge.
_DUPLICATES = {
    "exact": ("Exact copies", "exact copy"),
    "precision": ("The same vectors at another precision", "other precision"),
    "near": ("Nearly the same vectors", "near copy"),
}


class Gallery:
    """One gallery while it is being written to a folder. Methods refer to an exhibit by its index in `exhibits`.

    The page names every picture before any is drawn. So it works whenever drawing stops, and shows what exists by then.

    Attributes:
        problems: The files that could not be read or drawn, as the keys of a dict.
        duplicates: The groups of exhibits that have the same or nearly the same vectors.
    """

    def __init__(self, folder: Path, exhibits: Sequence[Exhibit], problems: Sequence[Problem]) -> None:
        self.folder, self.exhibits = folder, exhibits
        self.problems = dict.fromkeys(problems)  # An ordered set: the embeddings of one file may share a problem.
        self.duplicates = find_duplicates([exhibit.embedding for exhibit in exhibits])
        self._models = [families_of(exhibit.embedding) for exhibit in exhibits]
        self._nearest: list[list[list[str]] | None] = [None] * len(exhibits)
        self._planned: dict[int, list[PlannedPicture]] = {}
        self._previews: dict[int, Picture] = {}
        self._notes: dict[int, str] = {}

    def plan(self, painter: "Painter", model_name: str, negatives: Collection[int]) -> None:
        """Choose the pictures that the painter's model will draw. An exhibit that does not fit it becomes a problem.

        `negatives` holds the indices of the exhibits that go into the negative prompt.
        """
        sockets = [slot.socket for slot in painter.slots]
        for index, exhibit in enumerate(self.exhibits):
            if reason := misfit(exhibit.embedding, sockets):
                fits = f" It fits {', '.join(self._models[index])}." * bool(self._models[index])
                self._report(index, "Made for another model", RefusalKind.OTHER_MODEL.value, reason + fits)
            else:
                self._planned[index] = painter.plan_for(exhibit, negative=index in negatives)
                self._models[index] = self._models[index] or [model_name]
        found = nearest_words([self.exhibits[index].embedding for index in self._planned], painter.slots)
        for index, words in zip(self._planned, found, strict=True):
            self._nearest[index] = words

    def copy_previews(self) -> None:
        """Give each exhibit that will not be drawn the preview that lies beside its file."""
        # The embeddings of one file share a preview, which only one thread may read.
        wanted = {index: e.preview for index, e in enumerate(self.exhibits) if e.preview and index not in self._planned}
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
        for plan, error in painter.draw([plan for plans in self._planned.values() for plan in plans], self.folder):
            if error is None:
                drawn += 1
                continue
            for index, plans in list(self._planned.items()):
                if any(own.picture.file == plan.picture.file for own in plans):
                    del self._planned[index]
                    reason = str(error).replace(plan.trigger, self.exhibits[index].trigger)
                    self._report(index, "It could not be drawn", "that could not be drawn", reason)
        return drawn

    def _report(self, index: int, note: str, kind: str, reason: str) -> None:
        """List a problem with an exhibit. `note` goes on its card, and `kind` and `reason` are as in `Problem`."""
        self._notes.setdefault(index, note)
        self.problems[Problem(self.exhibits[index].name, kind, reason)] = None

    def _pictures(self, index: int) -> list[Picture]:
        if index in self._previews:
            return [self._previews[index]]
        return [plan.picture for plan in self._planned.get(index, ())]

    def write(self, title: str, summary: str, *, force: bool = False) -> Path:
        """Write the page. Cards that the model does not draw come last."""
        badges: dict[int, list[str]] = {}
        for group in self.duplicates:
            for index in group.members:
                badges.setdefault(index, []).append(_DUPLICATES[group.kind][1])
        order = sorted(range(len(self.exhibits)), key=lambda index: index not in self._planned)
        places = {index: place for place, index in enumerate(order)}
        cards = [self._card(index, badges.get(index, [])) for index in order]
        groups = [Group(_DUPLICATES[g.kind][0], [places[index] for index in g.members]) for g in self.duplicates]
        return write_page(
            self.folder, title, cards, summary=summary, groups=groups, problems=list(self.problems), force=force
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

    def forget_purged(self, registry: str) -> None:
        """Remove the pictures of the versions that the registry at this location no longer shows."""
        pictures.keep_shelves(self.folder, registry, {exhibit.shelf for exhibit in self.exhibits})

    def prune(self) -> None:
        """Remove the pictures of earlier runs that the page does not show."""
        shown = {picture.file for index in range(len(self.exhibits)) for picture in self._pictures(index)}
        pictures.prune(self.folder, shown)
