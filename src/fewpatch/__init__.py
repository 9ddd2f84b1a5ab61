"""Tissue classifiers from very few labels. Each command of the `fewpatch` program is a function here."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Slides are patient data. Both libraries read these when they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"

# Imported on first use, since torch takes seconds to load and `fewpatch --help` must not wait for it.
_HOMES = {
    "Executor": "executors",
    "FewpatchError": "errors",
    "InputError": "errors",
    "Model": "model.model",
    "PatchSet": "patches.patchset",
    "Slide": "slides.slide",
    "SlideOptions": "patches.sources.slides",
    "classify": "inference.classify",
    "compare": "commands.compare",
    "demo": "commands.demo",
    "embed": "commands.embed",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "fetch": "commands.fetch",
    "inspect": "commands.inspect",
    "load": "patches.loading",
    "load_model": "model.model",
    "load_recipe": "training.recipe",
    "manage_cache": "commands.cache",
    "predict": "commands.predict",
    "pretrain": "commands.pretrain",
    "search": "commands.search",
    "suggest": "commands.suggest",
    "train": "commands.train",
    "verdict_predict": "commands.verdict",
    "verdict_train": "commands.verdict",
    "view": "commands.view",
}

if TYPE_CHECKING:
    from fewpatch.commands.cache import manage_cache as manage_cache
    from fewpatch.commands.compare import compare as compare
    from fewpatch.commands.demo import demo as demo
    from fewpatch.commands.embed import embed as embed
    from fewpatch.commands.evaluate import evaluate as evaluate
    from fewpatch.commands.export import export as export
    from fewpatch.commands.inspect import inspect as inspect
    from fewpatch.commands.predict import predict as predict
    from fewpatch.commands.pretrain import pretrain as pretrain
    from fewpatch.commands.search import search as search
    from fewpatch.commands.suggest import suggest as suggest
    from fewpatch.commands.train import train as train
    from fewpatch.commands.verdict import verdict_predict as verdict_predict
    from fewpatch.commands.verdict import verdict_train as verdict_train
    from fewpatch.commands.view import view as view
    from fewpatch.errors import FewpatchError as FewpatchError
    from fewpatch.errors import InputError as InputError
    from fewpatch.executors import Executor as Executor
    from fewpatch.inference.classify import classify as classify
    from fewpatch.model.model import Model as Model
    from fewpatch.model.model import load_model as load_model
    from fewpatch.patches.loading import load as load
    from fewpatch.patches.patchset import PatchSet as PatchSet
    from fewpatch.patches.sources.slides import SlideOptions as SlideOptions
    from fewpatch.slides.slide import Slide as Slide
    from fewpatch.training.recipe import load_recipe as load_recipe
else:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'fewpatch' has no attribute {name!r}")
        return getattr(import_module(f"fewpatch.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
