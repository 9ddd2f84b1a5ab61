"""What went wrong while loading: each problem is logged once and kept for the PatchSet."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fewpatch.console import counted, log
from fewpatch.errors import InputError


@dataclass
class Problems:
    """The problems of the DATA called `name`, and the number of its inputs that were left out."""

    name: str
    skip_bad: bool = False
    messages: list[str] = field(default_factory=list)
    failed: int = 0
    quiet: bool = False

    def warn(self, message: str) -> None:
        self.adopt([f"{self.name}: {message}"])

    def adopt(self, messages: Iterable[str], failed: int = 0) -> None:
        """Add problems that already name their file."""
        self.failed += failed
        for message in messages:
            self.messages.append(message)
            self._log(message)

    def _log(self, message: str) -> None:
        if not self.quiet:
            log.warning(message)

    def reject(self, reasons: list[str], summary: str) -> None:
        """Stop at inputs that cannot be used, or with `skip_bad` record each. `summary` gives a count and a remedy."""
        if not reasons:
            return
        if not self.skip_bad:
            raise InputError(f"{self.name}: {summary}")
        self.failed += len(reasons)
        self.messages += [f"Left out {reason}" for reason in reasons]
        self._log(f"{self.name}: left out {counted(len(reasons), 'input')}. {summary}")

    def nothing_left(self) -> InputError:
        """The error for DATA that gave no patch. It ends with the nearest cause, or the last few if none was logged."""
        causes = self.messages[-10:] if self.quiet else self.messages[-1:]
        return InputError("\n  ".join([f"{self.name}: no patch can be used.", *causes]))

    def reject_unreadable(self, errors: list[str]) -> None:
        if errors:
            first = "" if len(errors) == 1 else "The first is "
            self.reject(errors, f"{counted(len(errors), 'file')} cannot be read. {first}{errors[0]}")
