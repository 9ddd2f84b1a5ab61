from pathlib import Path

import pytest

from fewpatch.errors import InputError
from fewpatch.studies.plan import load_plan, plan_names
from fewpatch.studies.report.published import load_published
from fewpatch.training.recipe import load_recipe

ONE_METHOD = '\n[[methods]]\nname = "a"\n'


def written(folder, text):
    (folder / "plan.toml").write_text(text, encoding="utf-8")
    return folder / "plan.toml"


def test_paths_in_a_file_start_there_and_given_ones_here(tmp_path):
    text = """
    data = "patches"
    weak = "w"
    test = "t"
    statistics = { test = "welch" }
    [[methods]]
    name = "a"
    recipe = "mine.toml"
    init = "encoder.safetensors"
    [[methods]]
    name = "b"
    recipe = "paper-crc"
    pretrain = { recipe = "weak", changes = { init = "imagenet" } }
    """
    plan = load_plan(written(tmp_path, text), {"test": Path("other"), "weak": None})
    assert (plan.data, plan.weak) == (str(tmp_path / "patches"), str(tmp_path / "w"))
    assert plan.test == str(Path.cwd() / "other")
    own, built_in = plan.methods
    assert (own.recipe, own.init) == (str(tmp_path / "mine.toml"), str(tmp_path / "encoder.safetensors"))
    assert (built_in.recipe, built_in.pretrain.changes) == ("paper-crc", {"init": "imagenet"})


def test_seeds_are_a_count_or_a_list_and_budgets_ascend(tmp_path):
    path = written(tmp_path, 'data = "d"\nseeds = 3\nbudgets = ["all", 100, 12, 12]' + ONE_METHOD)
    assert (load_plan(path).seeds, load_plan(path).budgets) == ((0, 1, 2), (12, 100, "all"))
    changed = load_plan(path, {"seeds": [7], "budgets": 5})
    assert (changed.seeds, changed.budgets) == ((7,), (5,))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fold = 3" + ONE_METHOD, "did you mean `folds`"),
        (ONE_METHOD + "unlabeled = true", "did you mean `unlabelled`"),
        (ONE_METHOD * 2, "two methods are named 'a'"),
        ("budgets = [0]" + ONE_METHOD, "numbers of labels"),
        ("budgets = [true]" + ONE_METHOD, "numbers of labels"),
        ("seeds = [1, 1]" + ONE_METHOD, "twice"),
        ("seeds = 1000000000" + ONE_METHOD, "`seeds`"),
        ('protocol = "fixed"' + ONE_METHOD, "needs test data"),
        ('protocol = "grouped"\ntest = "t"' + ONE_METHOD, "its own test folds"),
        ('validation = "v"' + ONE_METHOD, "belongs to a fixed split"),
        ('statistics.baseline = "b"' + ONE_METHOD, "names 'b'"),
        ('only = ["b"]' + ONE_METHOD, "names 'b'"),
        (ONE_METHOD + 'steps_as = "a"', "`steps_as` itself"),
        (ONE_METHOD + "pretrain = {}", "Give --weak"),
        ('weak = "w"' + ONE_METHOD + 'pretrain = {}\ninit = "random"', "both `init` and `pretrain`"),
        ("", "`methods`"),
    ],
)
def test_a_faulty_plan_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_plan(written(tmp_path, text), {"data": "d"})
    assert "plan.toml" in str(refusal.value)


def test_an_unknown_plan_lists_the_built_in_ones():
    with pytest.raises(InputError, match="more-labels, paper-crc, paper-pcam, paper-pi"):
        load_plan("paper")


@pytest.mark.parametrize("name", [name for name in plan_names() if name.startswith("paper")])
def test_a_papers_plan_covers_its_published_table(name):
    plan = load_plan(name, {"data": "d", "weak": "w", "test": None if name == "paper-crc" else "t"})
    planned = {(method.name, budget) for method in plan.methods for budget in plan.budgets}
    published = {(one.method, one.budget) for one in load_published(plan.published).figures if one.sd}
    assert published == {(name, budget) for name, budget in planned if name != "Random, long"}
    for method in plan.methods:
        assert load_recipe(method.recipe_for_all or method.recipe).encoder.backbone.startswith("resnet34")


def test_methods_that_need_no_weak_data_run_without_it():
    plan = load_plan("paper-crc", {"data": "d", "only": ["ImageNet", "Random"]})
    assert [method.name for method in plan.chosen] == ["Random", "ImageNet"]
