"""What a study found and how, in sentences."""

import math

import pandas as pd

from fewpatch import __version__
from fewpatch.console import counted
from fewpatch.evaluation.methods import describe_encoder, describe_recipe
from fewpatch.model.model import load_model
from fewpatch.model.published import name_backbone
from fewpatch.reports.citations import cite
from fewpatch.studies.layout import Study
from fewpatch.studies.report.scores import measure_difference

WORTHWHILE_GAIN = 0.01


def describe_design(study: Study) -> str:
    """The data, the split and the seeds."""
    plan, labelled = study.plan, study.data.labelled()
    folds = len(study.splits) // len(plan.seeds)
    first = "the first " if plan.first_folds == folds else ""
    how = {
        "stratified": f"{first}{counted(folds, 'fold')} of a stratified {plan.folds}-fold split",
        "grouped": f"{first}{counted(folds, 'fold')} that keep each {labelled.group_by} on one side",
        "leave-one-slide-out": f"each of {first}{counted(folds, 'slide')} held out in turn",
        "fixed": f"a fixed test set of {counted(len(study.splits[0].test), 'patch')}",
    }[study.protocol]
    cap = f" Each test set is cut to at most {plan.max_test:,} patches, drawn at random." if plan.max_test else ""
    patches = f"{len(labelled):,} labelled patches in {len(labelled.classes)} classes"
    return f"{patches}; {how}; {counted(len(plan.seeds), 'seed')}.{cap}"


def describe_tests(study: Study) -> str:
    """Where the p-values come from."""
    settings, fixed = study.plan.statistics, study.protocol == "fixed"
    if settings.test == "welch":
        test = "Welch's test, which takes the runs to be independent"
    elif fixed:
        test = "a t test on runs paired by seed"
    else:
        test = "a t test on runs paired by fold and seed, corrected for overlapping folds (Nadeau and Bengio, 2003)"
    adjusted = "adjusted by Holm's method over the whole table" if settings.holm else "not adjusted for their number"
    scope = " They describe chance in training, on this one test set." if fixed else ""
    return f"The p-values are two-sided, from {test}. They are {adjusted}.{scope}"


def describe_methods(study: Study) -> str:
    """A paragraph for a paper, with its references."""
    data, budgets = study.data, ", ".join(map(str, study.budgets))
    scale = f" at {data.mpp:g} µm/px" if data.mpp else ""
    sentences = [
        f"Methods were compared with fewpatch {__version__} on {describe_design(study)}",
        f"Patches were {data.size_px} px{scale}. The labels for each class were: {budgets}.",
    ]
    recipes = {(run.method, run.recipe.name): run.recipe for run in study.runs}
    for (method, name), recipe in recipes.items():
        backbones = [one.recipe.encoder.backbone for one in study.pretrainings if one.path == recipe.init_file]
        if recipe.init_file and not backbones:
            backbones = [load_model(recipe.init_file, allow_encoder=True).encoder.info.name]
        encoder = describe_encoder(name_backbone([*backbones, recipe.encoder.backbone][0]), recipe.init)
        encoder = str(data.origin or encoder)
        sentences.append(f"{method} used the recipe {name}, and {encoder}.")
        sentences.append(describe_recipe(recipe.model_dump(), kernel=bool(recipe.head and recipe.head.landmarks)))
    if len(study.plan.chosen) > 1:
        sentences.append(describe_tests(study))
    return cite(*sentences)


def judge_more_labels(study: Study, results: pd.DataFrame, summary: pd.DataFrame) -> str | None:
    """Whether the method that ends highest was still gaining over its last step.

    None without two label counts, and where the plan's question is which of several methods is best.
    """
    if len(study.plan.chosen) > 1 and study.plan.budgets != "auto":
        return None
    top = summary[summary["labels"] >= summary.groupby("method")["labels"].transform("max")]
    method = top.sort_values("score", ascending=False, kind="stable")["method"].iloc[0]
    curve = summary[summary["method"] == method].drop_duplicates("labels").sort_values("labels")
    if len(curve) < 2:
        return None
    before, after = curve.iloc[-2], curve.iloc[-1]
    own = results[results["method"] == method]
    more, fewer = (own[own["labels_per_class"] == end["labels_per_class"]] for end in (after, before))
    gain = measure_difference(study, more, fewer)
    if gain.low > 0 and gain.mean >= WORTHWHILE_GAIN:
        verdict = "More labels will probably help"
    elif gain.high < WORTHWHILE_GAIN or gain.low > 0:
        verdict = "More labels from these slides will probably help little"
    elif math.isnan(gain.low) and gain.p == 1:
        verdict = "More labels made no difference"
    else:
        verdict = "These runs cannot tell whether more labels will help"
    whose = f" of {method}" if len(study.plan.chosen) > 1 else ""
    interval = "" if math.isnan(gain.low) else f" (95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f})"
    return (
        f"{verdict}: going from {before['labels']:,.0f} to {after['labels']:,.0f} labels changed the mean "
        f"{study.metric_name}{whose} by {100 * gain.mean:+.1f} points{interval}."
    )
