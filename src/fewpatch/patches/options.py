"""How to open DATA. Every command builds one DataOptions, and hands it to `open_data`."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import FieldOfView, check_mpp
from fewpatch.slides.tissue import TissueRule
from fewpatch.storage.files import PathLike

Tiles = Literal["labelled", "all", "tissue"]
LabelsOf = Literal["patch", "slide", "patient"]


@dataclass(frozen=True)
class SlideOptions:
    """How slides become patches. Commands take it as `slide_options`.

    Args:
        unannotated: The class of tissue outside every annotation, also on slides with no annotation file.
        annotation_offset: (x, y) in level-0 pixels, added to annotations in place of QuPath's own origin.
        tissue: "detect" leaves out glass and pen ink, "keep-ink" only glass, and "everything" nothing.
        max_per_class: The most training patches of one class from one slide, and the most tiles of a slide that is
            labelled as a whole. None takes all.
        seed: Draws those patches. None takes the command's own seed.

    Raises:
        InputError: `tissue` is unknown, or `max_per_class` is under 1.

    Example:
        >>> fewpatch.train("slides", "model.safetensors", slide_options=fewpatch.SlideOptions(unannotated="normal"))
    """

    unannotated: str | None = None
    annotation_offset: tuple[float, float] | None = None
    tissue: TissueRule = "detect"
    max_per_class: int | None = 2000
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.tissue not in get_args(TissueRule):
            raise InputError(f"--tissue {self.tissue!r} is unknown. Use {', '.join(get_args(TissueRule))}.")
        if self.max_per_class is not None and self.max_per_class < 1:
            raise InputError(f"The most patches for a slide and class is {self.max_per_class}. Give 1 or more.")


@dataclass(frozen=True)
class DataOptions:
    """The options of `fewpatch.load`, which explains each. `fallback_mpp` is for files that state no resolution.

    `labels_of` says what a label describes. With None, that of a whole slide describes the slide, and others a patch.
    `as_slides` reads every picture as a slide, however small.
    """

    fallback_mpp: float | None = None
    field_of_view: FieldOfView = FieldOfView()
    patients: PathLike | None = None
    slides: SlideOptions = SlideOptions()
    seed: int = 0
    tiles: Tiles = "labelled"
    skip_bad: bool = False
    quiet: bool = False
    labels_of: LabelsOf | None = None
    features: PathLike | None = None
    as_slides: bool = False

    def __post_init__(self) -> None:
        check_mpp(self.fallback_mpp)
        wanted = self.field_of_view
        if self.features and (wanted.size_px or wanted.mpp) and not wanted.inherited:
            raise InputError("With --features, the tiles are the files' own. Leave out --patch-size and --at-mpp.")
        if self.labels_of not in (None, *get_args(LabelsOf)):
            raise InputError(f"--labels-of {self.labels_of!r} is unknown. Use {', '.join(get_args(LabelsOf))}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed {self.seed}: give a number from 0 to {2**32 - 1}.")

    @property
    def sampling_seed(self) -> int:
        return self.seed if self.slides.seed is None else self.slides.seed

    def at(self, size_px: int | None, mpp: float | None, whole: bool = False) -> Self:
        """The same options at the field of view of a model or of other data."""
        own = self.field_of_view
        inherited = not whole and (own.inherited or size_px != own.size_px)
        return replace(self, field_of_view=FieldOfView(size_px, mpp, whole, inherited))

    def for_pool(self) -> Self:
        """Every tissue tile, labelled or not. A bad file is counted and left out."""
        return replace(self, tiles="all" if self.tiles == "labelled" else self.tiles, skip_bad=True)

    def for_testing(self) -> Self:
        """Every labelled tile: a cap on each class would change the mix of classes, and so the accuracy."""
        return replace(self, slides=replace(self.slides, max_per_class=None))
