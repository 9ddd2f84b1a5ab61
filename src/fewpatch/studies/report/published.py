"""Published tables, kept as data with their citations."""

from pathlib import Path

from fewpatch.errors import InputError
from fewpatch.settings import Settings, read_toml, validate_settings
from fewpatch.studies.plan import Budget

BUILT_IN = Path(__file__).with_name("published_tables")


class PublishedScore(Settings):
    """Accuracy in per cent, as printed."""

    method: str
    budget: Budget
    mean: float
    sd: float | None = None


class Published(Settings):
    """A paper's table. `all_labels` is the labels a class that the budget "all" came to there."""

    citation: str
    all_labels: int
    figures: tuple[PublishedScore, ...]


def load_published(name: str) -> Published:
    """The built-in table of that name."""
    names = sorted(path.stem for path in BUILT_IN.glob("*.toml"))
    if name not in names:
        raise InputError(f"`published` is {name!r} in the plan, and there is no such table. Use {', '.join(names)}.")
    return validate_settings(Published, read_toml(BUILT_IN / f"{name}.toml"), name)
