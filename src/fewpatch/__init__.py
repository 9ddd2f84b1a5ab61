"""Few-shot tissue classifiers and whole-slide maps. Each command of the `fewpatch` program is a function here."""

import os

import lazy_loader

# Slides are patient data. Both libraries read these when they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use: torch takes seconds to load, and `--help` must not wait for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
