"""The learner on generated embeddings, in which every tile's class is known."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fewpatch.model.slide_head import SlideHead
from fewpatch.training.multiple_instance import Tiles, _Discriminant, fit_bags, split_tiles


def generate(seed, classes=2, bags=24, size=60, share=0.1, gap=8.0, normal=0, width=12):
    """Tiles and their classes. A bag's first tiles are of its class, and the others of the class `normal`."""
    rng, bag = np.random.default_rng(seed), np.arange(bags).repeat(size)
    truth = np.where(np.arange(len(bag)) % size < share * size, bag % classes, normal)
    embeddings = rng.normal(size=(len(bag), width)) + gap / 2**0.5 * np.eye(width)[truth]
    table = pd.DataFrame({"bag": bag, "bag_label": bag % classes, "label": -1, "slide": bag, "group": bag})
    return Tiles(embeddings.astype(np.float32), table, classes, "slide"), truth


@pytest.mark.parametrize(
    ("classes", "share", "normal", "found"),
    [(2, 0.1, 0, 0), (2, 0.1, 1, 1), (2, 0.3, 1, 1), (3, 0.1, 2, 2), (2, 1, 0, None), (4, 1, 0, None)],
)
def test_focal_and_diffuse_findings_are_told_apart_and_mapped(classes, share, normal, found):
    taught, (new, truth) = (
        generate(0, classes, share=share, normal=normal)[0],
        generate(1, classes, share=share, normal=normal),
    )
    classifier, head = fit_bags(taught, [*range(classes), None], 0)
    probabilities = classifier.probabilities(new.embeddings)
    assert head.normal == found
    assert min((probabilities.argmax(1) == k)[truth == k].mean() for k in range(classes)) > 0.97
    assert (head.probabilities(new.pool(head, probabilities)).argmax(1) == new.bag_labels).all()


def test_a_finding_in_one_tile_of_a_hundred_is_found():
    options = {"bags": 12, "size": 2000, "share": 0.01, "gap": 6}
    (classifier, head), (new, truth) = fit_bags(generate(0, **options)[0], [0, 1, None], 0), generate(1, **options)
    called = classifier.probabilities(new.embeddings).argmax(1)
    assert head.top_share <= 0.02 and called[truth == 1].mean() > 0.8 and called[truth == 0].mean() < 0.002


def test_marked_tiles_help_where_the_bags_say_little():
    gains = []
    for seed in range(4):
        options = {"bags": 8, "share": 0.03, "gap": 4, "width": 100}
        (taught, truth), (new, wanted) = generate(seed, **options), generate(seed + 10, **options)
        marked = Tiles(taught.embeddings, taught.table.assign(label=np.where(truth == 1, 1, -1)), 2, "slide")
        odds = (np.diff(fit_bags(one, [0], 0)[0].logits(new.embeddings))[:, 0] for one in (taught, marked))
        gains.append(np.diff([roc_auc_score(wanted, one) for one in odds])[0])
    assert np.mean(gains) > 0.1


def test_held_out_scores_are_those_of_a_discriminant_fitted_without_the_fold():
    tiles, _ = generate(0)
    weights = np.random.default_rng(0).random((len(tiles.table), 2), np.float32) ** 8
    folds = split_tiles(tiles.table, 3, 0)
    scores, _ = _Discriminant(tiles, folds).fit(weights)
    ridge = 250 / len(weights) * tiles.embeddings.var(0).mean() * np.eye(12)
    for test in folds:
        rest, own = np.delete(tiles.embeddings, test, 0).astype(float), np.delete(weights, test, 0)
        for k in range(2):
            direction = np.linalg.solve(np.cov(rest.T, ddof=0) + ridge, np.average(rest, 0, own[:, k]) - rest.mean(0))
            assert scores[test, k] == pytest.approx((tiles.embeddings[test] - rest.mean(0)) @ direction, abs=1e-4)


def test_pooling_takes_the_top_tiles_and_a_patients_worst_slide():
    tumour = np.array([0.9, 0.1, 0.8, 0.2, 0.5])
    tiles, slides = np.column_stack([1 - tumour, tumour]), np.array([[0.0, 4], [0, -2]])
    focal, diffuse = (SlideHead(labels_of="slide", normal=n, top_share=s) for n, s in ((0, 0.3), (None, 1)))
    assert focal.pool_tiles(tiles) == pytest.approx([0, np.log(9 * 4) / 2])
    assert np.diff(diffuse.pool_tiles(tiles)) == pytest.approx(np.log(tumour / (1 - tumour)).mean())
    assert (focal.pool_slides(slides, [1, 2])[1], diffuse.pool_slides(slides, [1, 2])[1]) == (4, 0)
