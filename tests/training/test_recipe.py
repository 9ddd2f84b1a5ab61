import pytest

from fewpatch.errors import InputError
from fewpatch.training.recipe import load_recipe, recipe_names


@pytest.mark.parametrize(
    ("name", "epochs", "batch", "schedule", "mpp", "size"),
    [
        ("paper-weak-crc", 100, 32, "exponential", 0.5, 150),
        ("paper-weak-pcam", 100, 32, "exponential", 0.97, 96),
        ("paper-crc", 200, 32, "exponential", None, None),
        ("paper-pcam", 100, 128, "exponential", None, None),
        ("paper-pcam-full", 10, 128, "drop", None, None),
        ("pi-baseline", 10, 128, "drop", None, None),
        ("pi", 10, 128, "drop", None, None),
        ("pi-plus", 10, 128, "drop", None, None),
    ],
)
def test_the_papers_recipes(name, epochs, batch, schedule, mpp, size):
    recipe, second_paper = load_recipe(name), name.startswith("pi")
    assert (recipe.loop.epochs, recipe.loop.batch, recipe.loop.schedule) == (epochs, batch, schedule)
    assert (recipe.mpp, recipe.patch_size, recipe.loop.learning_rate, recipe.augment.hue) == (mpp, size, 1e-4, 0.4)
    assert recipe.encoder.max_pool == recipe.loop.keep_best_epoch == second_paper
    assert recipe.encoder.input_for(recipe.encoder.backbone, 96, None) == (224 if second_paper else 96)
    assert recipe.loop.weight_decay == (1e-3 if second_paper else 0)


def test_every_recipe_carries_its_own_name():
    assert [load_recipe(name).name for name in recipe_names()] == recipe_names()


def test_a_file_builds_on_its_base_and_its_paths_start_beside_it(tmp_path):
    (tmp_path / "mine.toml").write_text(
        'base = "pi"\ninit = "e.safetensors"\n[loop]\nbatch = 8\n', encoding="utf-8-sig"
    )
    recipe = load_recipe(tmp_path / "mine.toml", {"loop.steps": 5, "mpp": None})
    assert (recipe.loop.objective, recipe.loop.batch, recipe.loop.steps) == ("pi", 8, 5)
    assert recipe.init_file == tmp_path.resolve() / "e.safetensors"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[loop]\nepoch = 3", r"unknown key `loop.epoch` \(did you mean `epochs`\?\)"),
        ("lernrate = 3", "unknown key `lernrate`"),
        ("[loop]\nbatch = 1", "`loop.batch`: .* 2"),
        ("[loop]\nlearning_rate = nan", "`loop.learning_rate`"),
        ("mpp = 0.5", r"needs a \[head\] or \[loop\]"),
        ('base = "bad.toml"', "its own `base`"),
        ('base = "swift"', "no such recipe"),
        ("[loop", "not a TOML file"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "bad.toml")


def test_a_path_to_weights_starts_at_the_recipes_file(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "own.toml").write_text('base = "quick"\nencoder.backbone = "uni=weights"', encoding="utf-8")
    assert load_recipe(tmp_path / "own.toml").encoder.backbone == f"uni={tmp_path / 'weights'}"


def test_a_length_in_epochs_replaces_a_recipes_own_steps(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "weak"\n[loop]\nepochs = 3', encoding="utf-8")
    assert load_recipe(tmp_path / "mine.toml").loop.steps_for(128) == 6
    assert load_recipe("weak", {"loop.epochs": 3}).loop.steps_for(128) == 6
    assert load_recipe("weak", {"loop.epochs": 3, "loop.steps": 7}).loop.steps_for(128) == 7
