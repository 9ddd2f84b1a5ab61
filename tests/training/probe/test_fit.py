from dataclasses import replace

import numpy as np
import pytest
import tiny
from scipy.special import softmax

from fewpatch.commands.load import load
from fewpatch.evaluation.estimate import inner_folds
from fewpatch.inference.classify import classify
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import FeatureSet
from fewpatch.patches.patchset import UNLABELLED, Read
from fewpatch.training.fit import fit
from fewpatch.training.probe import fit as frozen
from fewpatch.training.probe.classifier import ABSENT, fit_classifier, fit_temperature
from fewpatch.training.probe.label_propagation import guess_labels
from fewpatch.training.recipe import ProbeSettings
from fewpatch.training.weights import balance_weights


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    return load(tiny.write_patches(tmp_path_factory.mktemp("frozen") / "data", per_class=12)[1])


def with_column(patches, **columns):
    return replace(patches, table=patches.table.assign(**columns))


def test_classes_count_alike_and_slides_by_the_root_of_their_size(patches):
    some = with_column(patches.take(np.arange(14)), slide=["a"] * 9 + ["b", "c", "c", "a", "a"])
    weights = balance_weights(some)
    assert weights[:12].sum() == pytest.approx(7) == weights[12:].sum()
    assert [weights[:9].sum(), weights[10:12].sum()] == pytest.approx([3 * weights[9], 2**0.5 * weights[9]])


def test_a_class_without_labels_is_never_predicted(patches):
    two = patches.take(patches.targets != 1)
    points = np.eye(3, dtype=np.float32)[two.targets]
    probabilities = fit_classifier(points, two, ProbeSettings()).probabilities(np.eye(3, dtype=np.float32))
    assert probabilities[[0, 2]].argmax(1).tolist() == [0, 2]
    assert not probabilities[:, 1].any()


def test_the_temperature_that_made_the_labels_is_found():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (20_000, 3)).astype(np.float32)
    targets = rng.multinomial(1, softmax(logits.astype(float) / 2.5, axis=1)).argmax(1)
    logits[np.arange(500), targets[:500]] = ABSENT
    assert fit_temperature(logits, targets)[0] == pytest.approx(2.5, rel=0.05)


def test_a_balanced_loss_is_that_of_classes_made_equally_common():
    logits, targets = np.random.default_rng(0).normal(0, 1, (4000, 2)).astype(np.float32), np.arange(4000) // 3000
    logits[:, 0] += 2 - 3 * targets
    evened = np.r_[:4000, 3000:4000, 3000:4000]
    expected = fit_temperature(logits[evened], targets[evened])
    assert fit_temperature(logits, targets, balanced=True) == pytest.approx(expected, rel=0.01)
    assert fit_temperature(logits, targets)[1] < 0.9 * expected[1]


def test_a_few_right_answers_do_not_give_certainty():
    logits, targets = np.eye(2, dtype=np.float32)[[0, 1, 0, 1]], np.array([0, 1, 0, 1])
    assert softmax(logits[0] / fit_temperature(logits, targets)[0])[0] == pytest.approx(11 / 12, abs=0.01)


def test_labels_follow_the_shape_of_the_pool():
    """The far end of the long arc is nearer to the other class's label than to its own."""
    angles = np.concatenate([np.linspace(0, 1.5, 40), np.linspace(2, 2.3, 40)])
    points = np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    guesses = guess_labels(points[[0, 40]], np.array([0, 1]), points)
    assert set(guesses[:40]) - {UNLABELLED} == {0} and set(guesses[40:]) - {UNLABELLED} == {1}
    assert guesses[32] == 0


def test_the_estimate_says_how_it_was_made(patches):
    by_slide, no_ids = fit(patches, tiny.recipe()), fit(with_column(patches, slide=""), tiny.recipe())
    assert "by slide in 4 folds" in str(by_slide.estimate) and not by_slide.estimate.caveat
    assert "optimistic" in str(no_ids.estimate)
    assert "by patient in 2" in inner_folds(with_column(patches, patient=["p", "q"] * 18), 5, 0).method
    assert "one slide only" in inner_folds(with_column(patches, slide=patches.table["label"]), 5, 0).caveat
    assert fit(patches.take([0, 12]), tiny.recipe()).estimate is None


def test_labels_that_only_follow_the_slide_are_not_believed(patches):
    """Each colour is two slides, with opposite labels: a split over patches would score about half."""
    slides = [f"{label}{row % 2}" for row, label in enumerate(patches.table["label"])]
    confounded = with_column(patches, slide=slides).relabel([slide[-1] for slide in slides])
    assert fit(confounded, tiny.recipe(head={"estimate_folds": 6})).estimate.accuracy < 0.25


def test_a_wrong_label_is_suspected(patches):
    labels = patches.table["label"].tolist()
    right, labels[5] = labels[5], labels[-1]
    doubtful = fit(patches.relabel(labels), tiny.recipe()).label_errors
    assert doubtful[["path", "likelier"]].to_numpy().tolist() == [[patches.table["id"].iloc[5], right]]


def test_the_model_gives_the_fitted_classifiers_probabilities(patches, monkeypatch):
    parts, real = [], frozen.build_head
    monkeypatch.setattr(frozen, "build_head", lambda *arguments: parts.extend(arguments) or real(*arguments))
    model = fit(patches, tiny.recipe()).model
    projection, classifier, temperature = parts
    expected = classifier.probabilities(projection(extract_features(model.encoder, patches).features), temperature)
    assert classify(model, patches).probabilities == pytest.approx(expected, abs=0.02)


def test_a_pool_is_used_without_its_labels_or_the_held_out_slides(patches, monkeypatch):
    few, pool = patches.take(np.arange(36) % 12 < 4), patches.take(np.arange(36) % 12 >= 4)
    sizes, real = [], FeatureSet.fit_projection

    def recorded(known, rows=None):
        sizes.append(len(known.patches if rows is None else rows))
        return real(known, rows)

    monkeypatch.setattr(FeatureSet, "fit_projection", recorded)
    model = fit(few, tiny.recipe(), unlabelled=pool).model
    assert sizes == [27, 27, 27, 27, 36]
    assert model.key() == fit(few, tiny.recipe(), unlabelled=pool.relabel(["wrong"] * 24)).model.key()
    assert model.leakage.overlap(pool.table, "unlabelled")["pixels"].all()
    assert not model.leakage.overlap(pool.table)["pixels"].any()


def test_patches_unlike_training_are_flagged(patches, tmp_path):
    model = fit(patches.take(patches.table["label"].to_numpy() != "dark"), tiny.recipe()).model
    fresh = load(tiny.write_patches(tmp_path / "fresh", seed=1)[0])
    unfamiliar, dark = classify(model, fresh).unfamiliar, fresh.table["label"].to_numpy() == "dark"
    assert unfamiliar[dark].all() and unfamiliar[~dark].mean() < 0.25
    without_folds = fit(patches.take(np.r_[12:25]), tiny.recipe()).model
    assert classify(without_folds, fresh).unfamiliar[dark].all()


def test_the_kernel_head_is_kernel_logistic_regression(patches):
    """At its optimum, each landmark's weight is C times its patch's residual."""
    two = with_column(patches.take(np.arange(24)), slide="").relabel(["in", "out", "out", "in"] * 6)
    angles = np.arange(24) * np.pi / 2 + np.random.default_rng(0).normal(0, 0.2, 24)
    points = np.column_stack([np.cos(angles), np.sin(angles), np.random.default_rng(1).normal(0, 0.3, (24, 20))])
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    fitted = fit_classifier(points, two, ProbeSettings(c=24**0.5))
    for landmark, weight in zip(fitted.landmarks, fitted.weight[1], strict=True):
        kernel = [np.exp(-((landmark - other) ** 2).sum() / 2) for other in fitted.landmarks]
        chance = 1 / (1 + np.exp(-np.dot(kernel, fitted.weight[1]) - fitted.bias[1]))
        assert weight == pytest.approx(two.targets[(points @ landmark).argmax()] - chance, abs=0.02)


def test_fine_tuning_does_not_make_a_model_surer(patches):
    noisy = patches.relabel(np.roll(patches.table["label"], 3).tolist())
    recipes = tiny.recipe(), tiny.recipe("best", encoder={"turns": 1}, loop={"steps": 20, "learning_rate": 1e-3})
    quick, best = (classify(fit(noisy, recipe).model, noisy).probabilities for recipe in recipes)
    assert np.abs(quick - best).max() > 0.02
    assert best.max(1).mean() == pytest.approx(quick.max(1).mean(), abs=0.01)


def test_identical_patches_give_even_odds(patches):
    blank = replace(
        patches, reader=lambda rows: Read.whole(np.full((len(rows), tiny.SIDE, tiny.SIDE, 3), 244, np.uint8))
    )
    blank = with_column(blank, key=[f"blank-{row}" for row in range(len(blank))])
    assert classify(fit(blank, tiny.recipe()).model, blank).probabilities == pytest.approx(1 / 3, abs=0.05)
