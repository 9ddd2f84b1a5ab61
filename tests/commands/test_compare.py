"""Whole plans on generated patches. They prove which patches go where and what is kept, not accuracy."""

import json
import pickle
import shutil
import threading
from dataclasses import replace

import made_slides
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tiny

from fewpatch.commands.compare import compare
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors import Executor
from fewpatch.inference import features as embeddings
from fewpatch.studies import simulated_labelling as labelling
from fewpatch.studies import tasks
from fewpatch.studies.cautions import find_cautions
from fewpatch.studies.layout import lay_out
from fewpatch.studies.plan import load_plan
from fewpatch.studies.run_files import read_result, write_result
from fewpatch.training.finetune import loop

PLAN = """
mpp = 0.5
budgets = [2]
folds = 2
[changes]
init = "random"
encoder = { backbone = "test_resnet", input_px = [16, 64] }
[pretrain_changes]
init = "random"
encoder.backbone = "test_resnet"
patch_size = 32
loop = { epochs = 2, batch = 4 }
"""
FROZEN = {"name": "frozen", "changes": {"head": {"views": 0, "estimate_folds": 0}}}
TUNED = {"name": "tuned", "recipe": "paper-crc", "changes": {"loop": {"epochs": 2, "batch": 4}}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    tiny.write_patches(folder / "train")
    tiny.write_patches(folder / "test", per_class=4, seed=1)
    tiny.write_patches(folder / "weak", per_class=2, side=48, seed=2)
    (folder / "plan.toml").write_text('data = "train.csv"\nweak = "weak"' + PLAN, encoding="utf-8")
    return folder


def run(files, out, *methods, dry_run=False, executor=Executor(), **changes):
    changes = {"methods": list(methods or [FROZEN]), **changes}
    return compare(files / "plan.toml", out, changes=changes, device="cpu", dry_run=dry_run, executor=executor)


def study(files, *methods, out=None, **changes):
    return lay_out(load_plan(files / "plan.toml", {"methods": list(methods or [FROZEN]), **changes}), out or files)


def sheet(files, folder, change):
    table = pd.read_csv(files / "train.csv")
    change(table.assign(path=[str(files / path) for path in table["path"]])).to_csv(folder / "s.csv", index=False)
    return folder / "s.csv"


@pytest.fixture
def fits(monkeypatch):
    """The arguments of every call of `fit`."""
    calls, fit = [], tasks.fit

    def recorded(patches, recipe, **options):
        calls.append({"patches": patches, "recipe": recipe, **options})
        return fit(patches, recipe, **options)

    monkeypatch.setattr(tasks, "fit", recorded)
    return calls


def test_methods_share_folds_and_draws_that_keep_slides_apart(files):
    laid = study(files, FROZEN, TUNED, budgets=[1, 3], seeds=2)
    assert laid.protocol == "grouped" and len(laid.runs) == 16
    small, large = laid.runs[:8], laid.runs[8:]
    for frozen, tuned, larger in zip(small[::2], small[1::2], large[::2], strict=True):
        assert (frozen.labels.tolist(), frozen.test.rows.tolist()) == (tuned.labels.tolist(), tuned.test.rows.tolist())
        assert set(frozen.labels) < set(larger.labels) <= set(frozen.train.rows)
        assert np.bincount(laid.data.targets[larger.labels]).tolist() == [3, 3, 3]
        assert not set(frozen.train.patches.table["slide"]) & set(frozen.test.patches.table["slide"])
    assert len({one.split.run_seed for one in laid.runs}) == 4


def test_protocols_first_folds_and_the_cap(files):
    assert study(files, data=files / "train").protocol == "stratified"
    assert len(study(files, protocol="leave-one-slide-out").runs) == 4
    whole, part = study(files, folds=4), study(files, folds=4, first_folds=2)
    assert [one.path for one in part.runs] == [one.path for one in whole.runs[:2]]
    for capped, full in zip(study(files, folds=4, max_test=3).runs, whole.runs, strict=True):
        assert len(capped.test.rows) == 3 and set(capped.test.rows) < set(full.test.rows)
    assert study(files, budgets="auto").budgets == (1, 2, "all")


@pytest.mark.slow
def test_a_key_follows_content_and_not_names_or_paths(files, tmp_path):
    def keys(*methods, **changes):
        return {one.path.name for one in study(files, *methods, **changes).runs}

    shutil.copytree(files / "train", tmp_path / "train")
    shutil.copy(files / "train.csv", tmp_path)
    assert keys() == keys(FROZEN | {"name": "other"}, data=tmp_path / "train.csv", title="Another")
    for other in keys(seeds=[1]), keys(FROZEN | {"unlabelled": True}), keys(**{"changes.head.c": 3}), keys(budgets=3):
        assert not other & keys()
    encoder = tiny.trained_model(tmp_path / "a")
    before = keys(FROZEN | {"init": encoder})
    assert before == keys(FROZEN | {"init": shutil.copy(encoder, tmp_path / "copy.safetensors")})
    shutil.copy(tiny.trained_model(tmp_path / "b", side=40), encoder)
    assert not before & keys(FROZEN | {"init": encoder})


@pytest.mark.slow
def test_a_changed_plan_runs_only_what_changed_and_damage_is_mended(files, tmp_path, fits):
    first = run(files, tmp_path)
    assert (first.ran, first.failed, len(fits)) == (2, 0, 2)
    assert list(first.results)[:5] == ["method", "labels_per_class", "seed", "fold", "accuracy"]
    assert first.results["accuracy"].min() > 0.6
    table = (tmp_path / "results.csv").read_bytes()
    assert run(files, tmp_path, budgets=[2, 100, "all"]).ran == 4 and len(fits) == 4  # 100 is all there are
    cut, flipped = (tmp_path / "cells" / f"{key}.safetensors" for key in first.results["cell"])
    cut.write_bytes(cut.read_bytes()[:50])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x01")
    assert run(files, tmp_path).ran == 2
    assert (tmp_path / "results.csv").read_bytes() == table


@pytest.mark.slow
def test_a_plan_killed_in_mid_run_resumes_to_the_same_table(files, tmp_path, monkeypatch, caplog):
    method = TUNED | {"changes": {"loop": {"steps": 4, "batch": 4}}}
    run(files, tmp_path / "whole", method)
    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(loop, "CHECK_EVERY_STEPS", 2)
    rates, learning_rate = [], loop.learning_rate

    def killed_in_the_second_run(*arguments):
        rates.append(learning_rate(*arguments))
        if len(rates) == 8:
            raise KeyboardInterrupt
        return rates[-1]

    monkeypatch.setattr(loop, "learning_rate", killed_in_the_second_run)
    with pytest.raises(KeyboardInterrupt):
        run(files, tmp_path / "broken", method)
    assert run(files, tmp_path / "broken", method).ran == 1
    assert len(rates) == 10 and not list((tmp_path / "broken").rglob("*.checkpoint"))
    for name in "results.csv", "summary.csv", "tables.md":
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_two_workers_on_one_run_do_it_once(files, tmp_path, fits):
    one = study(files, out=tmp_path).runs[0]
    workers = [threading.Thread(target=one, args=["cpu"]) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(fits) == 1 and read_result(one.path)


def test_a_run_travels_without_pixels_and_gives_the_same_result(files):
    one = study(files).runs[0]
    sent = pickle.dumps(one)
    assert len(sent) < 3 * tiny.SIDE**2 * 2
    np.testing.assert_array_equal(pickle.loads(sent).compute("cpu").probabilities, one.compute("cpu").probabilities)


@pytest.mark.slow
def test_pretraining_is_shared_and_the_long_start_matches_its_steps(files, tmp_path, monkeypatch):
    outcomes, fit_encoder = [], tasks.fit_encoder

    def recorded(*arguments, **options):
        outcomes.append((fitted := fit_encoder(*arguments, **options)).log)
        return fitted

    monkeypatch.setattr(tasks, "fit_encoder", recorded)
    weak = {"pretrain": {"objective": "proxynca"}}
    methods = TUNED | weak, FROZEN | weak, TUNED | {"name": "long", "steps_as": "tuned"}
    planned = run(files, tmp_path / "out", *methods, first_folds=1, dry_run=True)
    assert "3 runs of 3 and 1 pre-training" in planned.summary() and planned.seconds is None
    assert not (tmp_path / "out").exists()
    tuned, frozen, long = run(files, tmp_path / "out", *methods, first_folds=1).results["steps"]
    assert len(outcomes) == 1 and (tuned, frozen, long) == (4, 0, outcomes[0].steps + 4)
    page = " ".join((tmp_path / "out" / "report.html").read_text(encoding="utf-8").split())
    assert f"after {outcomes[0].steps} steps of proxynca on 6 weak images" in page and "loop.epochs = 2." in page
    assert run(files, tmp_path / "out", *methods, first_folds=1, dry_run=True).cells["done"].all()


def test_a_dry_run_is_timed_by_the_stored_runs_of_the_nearest_budget(files, tmp_path):
    planned = run(files, tmp_path, dry_run=True)
    assert planned.seconds is None and "For an estimate of the time" in planned.summary()
    run(files, tmp_path, budgets=[1, 4], first_folds=1)
    for stored, seconds in zip(study(files, out=tmp_path, budgets=[1, 4], first_folds=1).runs, [10, 100], strict=True):
        write_result(stored.path, replace(read_result(stored.path), seconds=seconds))
    planned = run(files, tmp_path, budgets=[1, 3, 4], dry_run=True)
    assert planned.seconds == 10 + 2 * 100 + 100 and "4 runs of 6, in roughly 5 minutes" in planned.summary()
    assert run(files, tmp_path, FROZEN, TUNED, budgets=[1, 4], dry_run=True).seconds is None
    assert run(files, tmp_path, budgets=[1], first_folds=1, dry_run=True).seconds == 0


def test_a_failed_run_does_not_stop_the_others(files, tmp_path, monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("no <luck>")

    monkeypatch.setattr(tasks, "fit_encoder", broken)
    done = run(files, tmp_path, TUNED | {"pretrain": {}}, FROZEN)
    assert (done.failed, set(done.results["method"])) == (2, {"frozen"})
    assert "no &lt;luck&gt;" in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(FewpatchError, match=r"Every run failed.*no <luck>"):
        run(files, tmp_path, TUNED | {"pretrain": {}})
    assert set(pd.read_csv(tmp_path / "results.csv")["method"]) == {"frozen"}  # it has no finished successor


def test_a_fold_without_a_class_maps_probabilities_by_name(files, tmp_path):
    data = sheet(files, tmp_path, lambda table: table[(table["label"] != "dark") | (table["slide"] == "case-0-0")])
    done = run(files, tmp_path / "out", data=data, protocol="leave-one-slide-out", budgets=4)
    assert done.results["fewest_in_a_class"].tolist() == [0, 2, 2, 2]
    assert done.results["labels"].tolist() == [8, 10, 10, 10]
    lacking = read_result(tmp_path / "out" / "cells" / f"{done.results['cell'][0]}.safetensors")
    assert not lacking.probabilities[:, 0].any()
    assert (lacking.probabilities.argmax(1) == lacking.targets).tolist() == (lacking.targets != 0).tolist()
    pooled = np.average(done.results["accuracy"], weights=done.results["test_patches"])
    row = done.scores.iloc[0]
    assert row["pooled_accuracy"] == pytest.approx(pooled) != row["mean"]
    for name in "pooled_accuracy", "pooled_calibration_error":
        assert row[f"{name}_low"] <= row[name] + 1e-9 and row[name] < row[f"{name}_high"]
    assert "no label of dark" in done.summary()


def test_a_pool_has_no_labels_and_no_test_pixels_and_a_leak_is_named(files, tmp_path, fits):
    leaked = sheet(files, tmp_path, lambda table: table[table["slide"] == "case-0-1"])
    done = run(files, tmp_path / "out", FROZEN | {"unlabelled": True}, test=leaked, validation=files / "test.csv")
    (call,), laid = fits, study(files, test=leaked)
    pool, used = call["unlabelled"].table, {*call["patches"].table["key"], *laid.test.table["key"]}
    assert set(pool["key"]) == set(laid.data.table["key"]) - used and set(pool["label"]) == {""}
    assert len(call["validation"]) == 12
    assert "shares the slide of 6 test patches (case-0-1) and the pixels of 6" in done.summary()
    assert not list(find_cautions(study(files, test=files / "test.csv")))


def test_suggestions_never_depend_on_labels_not_yet_picked(files):
    pool, recipe = study(files).data, tiny.recipe(head={"views": 0})
    picked = labelling.Suggestions(9, 3, recipe).pick(pool, 0, "cpu")
    assert len(picked) == 9 and len(set(pool.targets[picked])) == 3
    others = pool.relabel(np.where(np.isin(np.arange(len(pool)), picked), pool.table["label"], "another"))
    np.testing.assert_array_equal(labelling.Suggestions(9, 3, recipe).pick(others, 0, "cpu"), picked)


def test_every_way_of_labelling_gets_the_same_total(files, tmp_path):
    methods = [FROZEN | {"name": way, "labels": way} for way in ("random", "suggested", "blind")]
    done = run(files, tmp_path, *methods, first_folds=1)
    assert done.results["labels"].tolist() == [6, 6, 6] and done.results["cell"].nunique() == 3


def test_labels_of_one_class_predict_that_class(files, tmp_path):
    data = sheet(files, tmp_path, lambda table: table.assign(slide=table["label"])[table["label"] != "pale"])
    assert run(files, tmp_path / "out", data=data).results["accuracy"].tolist() == [0, 0]


def test_users_text_stays_text(files, tmp_path):
    name = "=<b>a_b & 50%</b> | $x$"
    run(files, tmp_path, FROZEN | {"name": name}, title=name, budgets=[1, 2], published="crc")
    page, markdown, latex, csv = (
        (tmp_path / file).read_text(encoding="utf-8")
        for file in ("report.html", "tables.md", "tables.tex", "results.csv")
    )
    assert "<b>a_b" not in page and "&lt;b&gt;a_b" in page and "Teh and Taylor" in page
    assert r"| =\<b\>a\_b \& 50%\</b\> \| \$x\$ |" in markdown
    assert r"=$<$b$>$a\_b \& 50\%$<$/b$>$ \textbar{} \$x\$ &" in latex and latex.isascii()
    assert "\n'=<b>" in csv


def test_a_newer_run_is_refused_by_name(tmp_path):
    header = {"fewpatch": json.dumps({"format": "cell", "version": 99})}
    safetensors.numpy.save_file({"x": np.zeros(1)}, tmp_path / "cell.safetensors", header)
    with pytest.raises(InputError, match="cell format 99 is newer"):
        read_result(tmp_path / "cell.safetensors")


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        (FROZEN | {"changes": {"head.cc": 1}}, {}, "method 'frozen'.*unknown key `head.cc`"),
        (FROZEN | {"init": "missing.safetensors"}, {}, "no such file"),
        (FROZEN | {"pretrain": {"recipe": "best"}}, {}, "pre-training needs a .loop. and no .head."),
        (FROZEN | {"steps_as": "tuned"}, {}, "two recipes that take steps"),
        (FROZEN, {"published": "crk"}, "no such table"),
        (FROZEN, {"published": "crc", "statistics.metric": "balanced_accuracy"}, "published figures are accuracies"),
        (FROZEN, {"protocol": "stratified", "folds": 9}, "each class needs 9"),
    ],
)
def test_faults_are_found_before_any_training(files, tmp_path, fits, method, changes, message):
    with pytest.raises(InputError, match=message):
        run(files, tmp_path, TUNED, method, **changes)
    assert not fits


@pytest.mark.slow
def test_workers_give_the_table_of_a_serial_run(files, tmp_path):
    run(files, tmp_path / "serial", TUNED)
    assert run(files, tmp_path / "spread", TUNED, executor=Executor(jobs=2)).ran == 2
    serial, spread = (pd.read_csv(tmp_path / name / "results.csv") for name in ("serial", "spread"))
    pd.testing.assert_frame_equal(serial, spread, atol=1e-3)  # workers have fewer threads, so sums differ in order


@pytest.mark.slow
def test_a_shared_encoder_embeds_each_patch_once(files, tmp_path, monkeypatch):
    encoder, counts, run_encoder = tiny.trained_model(tmp_path), [], embeddings.run_encoder
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(embeddings, "run_encoder", lambda *both: counts.append(len(both[1])) or run_encoder(*both))
    done = run(files, tmp_path / "out", FROZEN | {"init": encoder}, budgets=[1, 2, "all"])
    assert counts == [24]
    assert "The data that trained model.safetensors shares the slide" in done.summary()


@pytest.mark.parametrize("protocol", ["grouped", "stratified"])
def test_the_cap_on_a_slide_thins_training_and_never_the_test_folds(tmp_path, protocol):
    for seed in range(2):
        made_slides.annotated_slide(tmp_path / "slides" / f"{seed}.tif", ("aaaa", "aaaa", "bb.."), seed=seed)
    (tmp_path / "plan.toml").write_text('data = "slides"' + PLAN, encoding="utf-8")
    whole, capped = (
        study(tmp_path, protocol=protocol, **{"changes.patch_size": 32, "slides.max_per_class": most})
        for most in (1000, 3)
    )
    for full, thin in zip(whole.runs, capped.runs, strict=True):
        assert thin.test.key == full.test.key
        assert thin.train.patches.table.value_counts(["slide", "label"]).max() <= 3 < len(full.train.rows) / 4
