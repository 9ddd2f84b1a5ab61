"""What the page is told of the files that it asked for."""

import os
import shlex
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

from fewpatch.viewer.session import Session

writing = threading.Lock()  # two tabs may ask at once


@dataclass(frozen=True)
class Written:
    """The files and folders that were written, the `command` to give them to, and `notes` for the user."""

    paths: list[Path]
    command: str
    notes: list[str]


def spell_command(session: Session, words: list[object]) -> str:
    features = session.launch.options.features
    texts = ["fewpatch", *map(str, words), *(["--features", str(Path(features).absolute())] if features else [])]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)
