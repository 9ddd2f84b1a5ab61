"""What went wrong while opening DATA: each problem is logged once and kept for the PatchSet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fewpatch.console import counted, log
from fewpatch.errors import InputError


@dataclass(frozen=True)
class Problem:
    """A message that names its file. `failed` is the number of inputs that it cost."""

    message: str
    failed: int = 0

    def __str__(self) -> str:
        return self.message


@dataclass
class Problems:
    """Gathers the problems of the DATA called `name`. Without `skip_bad`, an input that cannot be used is an error."""

    name: str
    skip_bad: bool = False
    quiet: bool = False
    found: list[Problem] = field(default_factory=list)

    def warn(self, message: str, failed: int = 0) -> None:
        """Add a problem of the DATA as a whole."""
        self.add(f"{self.name}: {message}", failed)

    def add(self, message: str, failed: int = 0) -> None:
        """Add a problem whose message already names its file."""
        self.found.append(Problem(message, failed))
        if not self.quiet:
            log.warning(message)

    @contextmanager
    def one_input(self) -> Iterator[None]:
        """With `skip_bad`, an InputError in the block costs one input, and the work goes on."""
        try:
            yield
        except InputError as error:
            if not self.skip_bad:
                raise
            self.add(str(error), failed=1)

    def reject(self, reasons: list[str], summary: str) -> None:
        """Stop at inputs that cannot be used, or with `skip_bad` record each. `summary` gives a count and a remedy."""
        if not reasons:
            return
        if not self.skip_bad:
            raise InputError(f"{self.name}: {summary}")
        self.found += [Problem(f"Left out {reason}", failed=1) for reason in reasons]
        if not self.quiet:
            log.warning(f"{self.name}: left out {counted(len(reasons), 'input')}. {summary}")

    def reject_unreadable(self, errors: list[str]) -> None:
        """As `reject`, for files that could not be decoded."""
        if errors:
            first = "" if len(errors) == 1 else "The first is "
            self.reject(errors, f"{counted(len(errors), 'file')} cannot be read. {first}{errors[0]}")

    def nothing_left(self) -> InputError:
        """The error for DATA that gave no patch. It ends with the nearest cause, or the last few if none was logged."""
        causes = self.found[-10:] if self.quiet else self.found[-1:]
        return InputError("\n  ".join([f"{self.name}: no patch can be used.", *map(str, causes)]))
