"""How a model was made, in sentences for the methods of a paper. They name no file, slide or patient."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from fewpatch.console import counted
from fewpatch.model.model import Model
from fewpatch.model.stored_features import StoredFeatures
from fewpatch.reports.citations import ENCODER_SOURCES

_PAPERS = {"proxynca": "Teh and Taylor, 2019a", "pi": "Teh and Taylor, 2019b", "pi-plus": "Teh and Taylor, 2019b"}


def describe_model(model: Model) -> str:
    """Its encoder, recipe, labels, split and version. `cite` adds the references."""
    made, head, info = model.provenance, model.slide_head, model.encoder.info
    recipe, counts = made.get("recipe", {}), made.get("labels", {})
    name = f"the recipe {made['recipe_name']} and " if "recipe_name" in made else ""
    scale = f"{model.mpp:g} µm/px" if model.mpp else "an unrecorded resolution"
    labels = counted(sum(counts.values()), f"labelled {head.labels_of if head else 'patch'}")
    classes = ", ".join(f"{count:,} {label}" for label, count in counts.items())
    marks = f" and {counted(made['marked_tiles'], 'marked tile')}" if made.get("marked_tiles") else ""
    encoder = describe_encoder(info.name, recipe.get("init", "imagenet"))
    sentences = [
        f"A classifier was trained with fewpatch {made.get('fewpatch', '(version not recorded)')}, using "
        f"{name}seed {made.get('seed', 0)}, on {labels} ({classes}){marks}.",
        f"Patches of {model.size_px} px at {scale} were encoded at {info.backbone.input_px} px by {encoder}.",
    ]
    if isinstance(model.encoder, StoredFeatures):
        sentences[-1] = f"It took {model.encoder.origin}, which had been extracted beforehand."
    if head:
        sentences.append(
            f"With the encoder frozen, a linear discriminant (Fisher, 1936) was fitted to {made['tiles']:,} tiles by "
            f"multiple-instance learning (Dietterich et al., 1997). The findings were taken to be "
            f"{head.describe(model.classes)}."
        )
    else:
        sentences.append(describe_recipe(recipe, kernel=bool(model.head.info.landmarks)))
    if made.get("unlabelled"):
        sentences.append(f"Labels were also propagated to {counted(made['unlabelled'], 'unlabelled patch')}.")
    if model.token_head:
        sentences.append("Maps came from a second logistic regression, on the encoder's tokens.")
    if made.get("estimate"):
        estimate = made["estimate"]
        sentences.append(f"Accuracy was estimated on labels that were {estimate['method']}. {estimate['caveat']}")
    return " ".join(filter(None, map(str.strip, sentences)))


def describe_encoder(name: str, init: str) -> str:
    """An encoder with its source and weights. `init` is "random", "imagenet", or anything else for earlier training."""
    name = name if name.startswith("hf-hub:") else PurePath(name).name
    if init == "random":
        return f"{name} with random starting weights"
    sources = [source for pattern, source in ENCODER_SOURCES.items() if re.search(pattern, name.lower())]
    cited = f"{name} ({sources[0]})" if sources else name
    if init == "imagenet":
        return f"{cited} with its published weights"
    return f"{cited} with weights from earlier training in fewpatch, such as on weak labels (Teh and Taylor, 2019a)"


def describe_recipe(recipe: Mapping[str, Any], kernel: bool) -> str:
    """What the recipe of a model's provenance does with labels of patches."""
    loop, sentences = recipe.get("loop"), []
    if recipe.get("head"):
        kind = " with an RBF kernel in Nyström's approximation (Williams and Seeger, 2001)" if kernel else ""
        sentences.append(f"A class-balanced logistic regression{kind} was fitted on the frozen encoder's features.")
    if loop:
        length = counted(loop["steps"], "step") if loop["steps"] else counted(loop["epochs"], "epoch")
        paper = f" ({_PAPERS[loop['objective']]})" if loop["objective"] in _PAPERS else ""
        sentences.append(
            f"The network was trained with the objective {loop['objective']}{paper} for {length}, in batches of "
            f"{loop['batch']}, from a learning rate of {loop['learning_rate']:g}."
        )
    return " ".join(sentences)
