"""History: the data's own labels, with the user's actions laid over them in order."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import shapely

from fewpatch.errors import InputError
from fewpatch.patches.patchset import UNLABELLED, Mask, PatchSet, Rows
from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.slides.annotations.shapes import Geometry
from fewpatch.slides.colours import choose_colours, is_distinct
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.slide import Slide
from fewpatch.viewer.labels.classes import MAX_CLASSES, Classes, replay_classes
from fewpatch.viewer.labels.drawing import Canvas, Drawing, Layer
from fewpatch.viewer.labels.locations import add_places, find_grid_rows, find_rows, locate_rows, owners
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.labels.store import Action, LabelStore, Place, Sender


@dataclass(frozen=True, eq=False)
class Step:
    """An action on today's pool: its `rows`, those whose own label it `hides`, and its layer on each slide."""

    action: Action
    rows: Rows
    hides: Rows
    layers: dict[int, Layer] = field(default_factory=dict)


class History:
    """`now` changes only after the store has the change. One thread at a time may make changes.

    The pool gains a patch for each stored label that is not on its grid: use `pool`. `given` has the target of each
    class name in the data or the model, and `absent` counts stored labels and strokes that lie outside this data.
    """

    def __init__(
        self, store: LabelStore, pool: PatchSet, slides: list[Slide], model_colours: Mapping[str, Colour]
    ) -> None:
        self._store, self._model_classes = store, list(model_colours)
        actions = store.read_actions()
        drawn = [shape.label for labels in pool.drawn for shape in labels.shapes]
        known = set(map(fold_class, pool.classes))
        names = [*model_colours, *pool.classes, *(name for name in drawn if fold_class(name) not in known)]
        self.given = self._adopt(names, actions.values())
        self._first_names = store.read_classes()
        self._given_colours: dict[int, Colour] = {}
        for name, colour in (*model_colours.items(), *pool.colours.items()):
            if name in model_colours or is_distinct(colour, self._given_colours.values()):
                self._given_colours.setdefault(self.given[name], colour)
        standing = [action for action in actions.values() if not action.undone]
        last = {place: action.target for action in standing if action.kind != "skip" for place in action.places}
        self.pool = add_places(pool, slides, [place for place, target in last.items() if target is not None])
        self.owners = owners(self.pool, slides)
        edges = np.searchsorted(self.owners, np.arange(len(slides) + 1)).tolist()
        self.canvases = [
            Canvas(slide, self.pool, slice(first, stop), self.given)
            for slide, first, stop in zip(slides, edges, edges[1:], strict=False)
        ]
        self._numbers = {slide.key: number for number, slide in enumerate(slides)}
        places = list(dict.fromkeys(place for action in actions.values() for place in action.places))
        row_of = dict(zip(places, find_rows(self.pool, slides, places).tolist(), strict=True))
        self.absent = sum(row_of[place] < 0 for place, target in last.items() if target is not None)
        self.absent += sum(bool(one.stroke and one.stroke.content not in self._numbers) for one in standing)
        # A later action names the very place that an earlier one did, and so overrules it at any patch size.
        self._places: dict[int, Place] = {row_of[place]: place for place in last}
        self._own = np.array([*(self.given[name] for name in pool.classes), UNLABELLED])[self.pool.targets]
        self._own_outlined = np.zeros(len(self.pool), bool)
        for canvas in self.canvases:
            self._own_outlined[canvas.span] = canvas.find_outlined_rows()
        hidden = {place for action in standing for place, hides in action.places.items() if hides}
        self._overrule({place: target for place, target in last.items() if target is not None or place in hidden})
        self.steps = {
            number: self._place(action, [row_of[place] for place in action.places])
            for number, action in actions.items()
        }
        classes = self._replay_classes(self._first_names, self.steps)
        self.now = self._replay(classes, [Drawing(canvas, (), ()) for canvas in self.canvases], 0, 0)

    def _adopt(self, names: Sequence[str], actions: Collection[Action]) -> dict[str, int]:
        """The class that each of these names stands for, made if it is new."""
        given, classes = self._store.read_given_names(), replay_classes(self._store.read_classes(), actions)
        new = [name for name in dict.fromkeys(names) if name not in given]
        if len(classes.names) + len({fold_class(name) for name in new if classes.find(name) is None}) > MAX_CLASSES:
            raise InputError(f"The viewer shows at most {MAX_CLASSES} classes. Merge some, or give part of the data.")
        for name in new:
            target = classes.find(name)
            given[name] = len(classes.names) if target is None else target
            self._store.add_given_name(name, given[name])
            classes = replay_classes(self._store.read_classes(), actions)
        return {name: given[name] for name in names}

    def _overrule(self, said: dict[Place, int | None]) -> None:
        """Drop the data's labels that were corrected at another size, on another grid."""
        which, rows = find_grid_rows(self.pool, [canvas.slide for canvas in self.canvases], said)
        targets = np.array([UNLABELLED if target is None else target for target in said.values()], np.int64)[which]
        self._own[rows[self._own[rows] != targets]] = UNLABELLED

    def _place(self, action: Action, rows: Sequence[int] | Rows) -> Step:
        """Find what an action touches. `rows` has the pool's row for each of its places, or -1."""
        if action.stroke and action.stroke.content in self._numbers:
            number, (_, _, area, hides) = self._numbers[action.stroke.content], action.stroke
            canvas, layer = self.canvases[number], Layer(area, action.target, True, hides)
            return Step(action, canvas.find_rows(area), canvas.find_rows(hides), {number: layer})
        found, hiding = np.array(rows, np.int64), np.array(list(action.places.values()), bool)
        by_slide: dict[int, list[Place]] = {}
        for place in action.places if action.kind != "skip" else ():
            if place.content in self._numbers:
                by_slide.setdefault(self._numbers[place.content], []).append(place)
        layers = {
            number: Layer(_unite(places), action.target, False, _unite(filter(action.places.get, places)))
            for number, places in by_slide.items()
        }
        return Step(action, found[found >= 0], found[(found >= 0) & hiding], layers)

    def _replay_classes(self, first_names: Sequence[str], steps: dict[int, Step]) -> Classes:
        classes = replay_classes(first_names, (step.action for step in steps.values()))
        heirs = [classes.heirs[self.given[name]] for name in self._model_classes]
        kept = [heir for heir in heirs if heir != UNLABELLED]
        merged = [name for name, heir in zip(self._model_classes, heirs, strict=True) if kept.count(heir) > 1]
        if heirs and not kept:
            raise InputError("The given model needs at least one of its classes. To do without, leave out --model.")
        if merged:
            raise InputError(
                f"The given model keeps {' and '.join(merged)} apart, so they cannot be one class. "
                "Leave out --model to merge them, or keep them apart in another --project."
            )
        return classes

    def _replay(self, classes: Classes, earlier: Sequence[Drawing], version: int, taught: int) -> Snapshot:
        own, targets, outlined = self._own.copy(), self._own.copy(), self._own_outlined.copy()
        actions, skipped, painted = np.zeros_like(own), np.zeros(len(own), bool), np.zeros(len(own), bool)
        layers: list[list[Layer]] = [[] for _ in self.canvases]
        for number, step in self.steps.items():
            kind, rows = step.action.kind, step.rows
            if step.action.undone:
                continue
            for slide, layer in step.layers.items():
                layers[slide].append(layer)
            if kind == "skip":
                skipped[rows] = True
            elif kind == "label":
                targets[rows], outlined[rows], actions[rows] = step.action.target, False, number
            elif kind == "paint":
                rows = rows[targets[rows] != step.action.target]
                targets[rows], actions[rows] = UNLABELLED, number
            else:
                own[step.hides] = UNLABELLED
                targets[rows], outlined[rows], actions[rows] = own[rows], self._own_outlined[rows], 0
        targets = classes.inherit(targets)
        drawings = tuple(_redraw(old, tuple(new), classes) for old, new in zip(earlier, layers, strict=True))
        for drawing in drawings:
            if drawing.strokes:
                rows, found = drawing.painted[["row", "target"]].to_numpy().T
                free = targets[rows] == UNLABELLED
                targets[rows[free]], painted[rows[free]] = found[free], True
        skipped &= targets == UNLABELLED
        outlined |= painted
        given = {str(target): colour for target, colour in self._given_colours.items()}
        colours = tuple(choose_colours(list(map(str, range(len(classes.names)))), given).values())
        return Snapshot(
            self.pool, classes, colours, targets, actions, outlined, painted, skipped, drawings, version, taught
        )

    def locate(self, rows: Rows, clearing: bool) -> dict[Place, bool]:
        """These rows as the store keeps them, and whether `clearing` each would hide a label of the data."""
        hides = clearing & (self._own[rows] != UNLABELLED)
        for number in np.unique(self.owners[rows]).tolist() if clearing else ():
            if number >= 0:
                here, canvas = np.flatnonzero(self.owners[rows] == number), self.canvases[number]
                centres = shapely.points(canvas.centres[rows[here] - canvas.span.start])
                hides[here[canvas.own_tree.query(centres, "intersects")[0]]] = True
        found = zip(rows.tolist(), locate_rows(self.pool, rows), hides.tolist(), strict=True)
        return {self._places.get(row, place): hidden for row, place, hidden in found}

    def find_own(self, slide: int, area: Geometry) -> Geometry:
        """The part of an area that holds labels of the data."""
        canvas = self.canvases[slide]
        rows = canvas.find_rows(area)
        tiles = canvas.outline_rows(rows[(self._own[rows] != UNLABELLED) & ~self._own_outlined[rows]])
        shapes = canvas.own_tree.geometries[canvas.own_tree.query(area, "intersects")]
        near = shapely.intersection([*tiles, *shapes], area.envelope)
        return shapely.union_all(shapely.buffer(near, 1, join_style="mitre", cap_style="square")) & area

    def find_names_before(self, number: int) -> tuple[str, ...]:
        """What the classes were called when this action was taken."""
        renames = [step.action for other, step in list(self.steps.items()) if other < number and step.action.name]
        return replay_classes(self._first_names, renames).names

    def find_hidden(self) -> Mask:
        """The rows that the data labels, and that have no label now."""
        return np.asarray((self.pool.targets != UNLABELLED) & ~self.now.labelled)

    def record(self, action: Action, rows: Rows, sender: Sender) -> int:
        """Take an action, whose places are these rows, and return its id."""
        step = self._place(action, rows)
        first_names = [*self._first_names, action.name or ""] if action.kind == "add" else self._first_names
        classes = self._replay_classes(first_names, self.steps | {0: step})
        classes.require_distinct(self.now.classes)
        number = self._store.record(action, sender)
        self._first_names = first_names
        self._publish(number, step, classes)
        return number

    def set_undone(self, number: int, undone: bool, sender: Sender) -> None:
        """Undo an action, or redo it in its old place in the order."""
        step = self.steps[number]
        step = replace(step, action=replace(step.action, undone=undone))
        steps = self.steps | {number: step}
        self._require_classes_added([one.action for one in steps.values()])
        classes = self._replay_classes(self._first_names, steps)
        classes.require_distinct(self.now.classes)
        self._store.set_undone(number, undone, sender)
        self._publish(number, step, classes)

    def _require_classes_added(self, actions: list[Action]) -> None:
        withdrawn = {action.target for action in actions if action.kind == "add" and action.undone}
        for action in actions:
            if not action.undone and action.target is not None and withdrawn & {action.target, action.heir}:
                name = self.now.classes.names[action.target]
                raise InputError(f"The class {name} is needed for other changes, perhaps in another tab.")

    def _publish(self, number: int, step: Step, classes: Classes) -> None:
        self.steps[number], version = step, self.now.version + 1
        taught = self.now.taught if step.action.kind == "skip" else version
        self.now = self._replay(classes, self.now.drawings, version, taught)


def _unite(places: Iterable[Place]) -> Geometry:
    x, y, extent = np.array([place[2:5] for place in places], np.int64).reshape(-1, 3).T
    return shapely.union_all(shapely.box(x, y, x + extent, y + extent))


def _redraw(old: Drawing, layers: tuple[Layer, ...], classes: Classes) -> Drawing:
    """The old drawing, with all that it has worked out, if nothing on its slide has changed."""
    return old if (old.layers, old.heirs) == (layers, classes.heirs) else Drawing(old.canvas, layers, classes.heirs)
