import json
import socket
import subprocess
import sys

import made_slides as made
import pytest
import safetensors.torch
import tiny
import torch

from fewpatch.commands.load import load
from fewpatch.commands.pretrain import pretrain
from fewpatch.commands.train import train
from fewpatch.errors import FewpatchError, InputError
from fewpatch.inference import features as embeddings
from fewpatch.inference.projection import FeatureSet
from fewpatch.model.model import load_model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.storage.outputs import exclusive


@pytest.fixture
def data(tmp_path):
    return tiny.write_patches(tmp_path / "data")


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["proxynca", "classification"])
def test_pretraining_hands_on_its_backbone_and_objective(data, tmp_path, objective):
    large, _ = tiny.write_patches(tmp_path / "large", per_class=2, side=80)
    made = pretrain(large, tmp_path / "e", recipe=tiny.recipe("weak"), objective=objective, patch_size=32, steps=3)
    still = tiny.recipe("paper-crc", loop={"learning_rate": 1e-12, "steps": 1})
    model = train(data[0], tmp_path / "m", recipe=still, init=made.path).model
    assert model.head.info.proxies == (objective == "proxynca")
    torch.testing.assert_close(
        list(model.encoder.parameters()), list(load_model(made.path, allow_encoder=True).encoder.parameters())
    )
    assert train(data[0], tmp_path / "q", init=made.path).estimate.accuracy > 0.9
    with pytest.raises(InputError, match="an encoder, with no classes"):
        load_model(made.path)
    with pytest.raises(InputError, match="not a resnet18"):
        train(data[0], tmp_path / "m", init=made.path, backbone="resnet18")


@pytest.mark.parametrize(
    ("source", "by", "count"), [(1, "auto", 4), (0, "auto", 3), (0, "image", 24), (1, "folder", 3)]
)
def test_weak_labels(data, tmp_path, source, by, count):
    made = pretrain(data[source], tmp_path / "e", recipe=tiny.recipe("weak"), label_by=by, patch_size=16, steps=1)
    assert made.encoder.provenance["weak_classes"] == count


@pytest.mark.slow
def test_a_pretrained_encoder_sees_tissue_at_the_size_it_learned(data, tmp_path):
    large, _ = tiny.write_patches(tmp_path / "large", per_class=2, side=128)
    made = pretrain(large, tmp_path / "e", backbone="test_resnet", mpp=0.5, patch_size=128, steps=1)
    assert made.encoder.encoder.input_px == 64
    assert train(data[0], tmp_path / "m", init=made.path, mpp=3).model.encoder.input_px == 96


@pytest.mark.slow
def test_steps_leave_a_picture_of_their_loss_and_never_replace_anothers(data, tmp_path):
    recipe, picture = tiny.recipe("paper-crc", loop={"steps": 12, "batch": 4}), tmp_path / "m.loss.png"
    trained = train(data[0], tmp_path / "m", recipe=recipe)
    assert trained.losses_path == picture and picture.read_bytes().startswith(b"\x89PNG")
    assert f"to {trained.model.provenance['loss']:.3f}. Its curve is in {picture}" in trained.summary()
    assert train(data[0], tmp_path / "m", recipe=tiny.recipe()).losses is None and not picture.exists()
    (tmp_path / "e.loss.png").write_bytes(b"mine")
    made = pretrain(data[0], tmp_path / "e", recipe=tiny.recipe("weak"), patch_size=16, steps=1)
    assert (made.losses_path.name, (tmp_path / "e.loss.png").read_bytes()) == ("e.loss-2.png", b"mine")


def test_pretraining_matches_resolutions(tmp_path):
    """At 0.97 µm/px a 96 px crop needs 186 px of a 0.5 µm/px image."""
    options = {"recipe": tiny.recipe("paper-weak-pcam"), "mpp": 0.5, "steps": 1}
    made = pretrain(tiny.write_patches(tmp_path / "a", 1, 190)[0], tmp_path / "e", **options)
    assert (made.encoder.size_px, made.encoder.mpp) == (96, 0.97)
    with pytest.raises(InputError, match="cannot fill"):
        pretrain(tiny.write_patches(tmp_path / "b", 1, 170)[0], tmp_path / "e", **options)


def test_training_again_reuses_embeddings_and_gives_the_same_file(data, tmp_path, monkeypatch):
    first = train(data[1], tmp_path / "a", recipe=tiny.recipe(), labels_per_class=5)
    assert set(first.model.provenance["labels"].values()) == {5}
    monkeypatch.setattr(embeddings, "_write_shard", None)  # it follows any patch that is embedded anew
    assert (
        train(data[1], tmp_path / "b", recipe=tiny.recipe(), labels_per_class=5).path.read_bytes()
        == first.path.read_bytes()
    )


def test_a_model_holds_no_name_or_path(data, tmp_path):
    (tmp_path / "patients.csv").write_text("slide,patient\n" + "".join(f"case-0-{i},person-{i}\n" for i in range(4)))
    (tmp_path / "secret.toml").write_text('base = "quick"\ninit = "secret-encoder"')
    pretrain(data[1], tmp_path / "secret-encoder", recipe=tiny.recipe("weak"), patch_size=16, steps=1)
    train(data[1], tmp_path / "m", recipe=tmp_path / "secret.toml", patients=tmp_path / "patients.csv")
    for name in "m", "secret-encoder":
        stored = (tmp_path / name).read_bytes()
        assert not [word for word in ("case-", "person-", "secret", tmp_path.name, ".png") if word.encode() in stored]


def test_a_loss_that_is_not_a_number_saves_nothing(data, tmp_path):
    with pytest.raises(FewpatchError, match="no model was saved"):
        train(data[0], tmp_path / "m", recipe=tiny.recipe("paper-crc", loop={"learning_rate": 1e30}), steps=30)
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels_per_class": 9}, "needs 9 labels"),
        ({"steps": 5}, "takes no steps"),
        ({"backbone": "resnot18"}, "--backbone resnot18: unknown"),
        ({"init": "nowhere"}, "nowhere: no such file"),
        ({"device": "cuda:99"}, "no such device"),
        ({"seed": -1}, "--seed -1"),
        ({"changes": {"head.see": 1}}, "unknown key `head.see`"),
    ],
)
def test_bad_options(data, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(data[0], tmp_path / "m", recipe=tiny.recipe(), **options)


def test_one_class_is_too_few(tmp_path):
    folder, _ = tiny.write_patches(tmp_path / "one", classes=["pink"])
    with pytest.raises(InputError, match="only the class 'pink'"):
        train(folder, tmp_path / "m", recipe=tiny.recipe())
    with pytest.raises(InputError, match="no labels"):
        train(folder / "pink", tmp_path / "m", recipe=tiny.recipe())


def test_splits_are_not_learned_as_classes(tmp_path):
    for seed, split in enumerate(["train", "Test"]):
        tiny.write_patches(tmp_path / "data" / split, per_class=1, seed=seed)[1].unlink()
    with pytest.raises(InputError, match="are splits, not classes"):
        train(tmp_path / "data", tmp_path / "model", recipe=tiny.recipe())


def test_other_files_are_never_replaced(data, tmp_path):
    before = data[1].read_bytes()
    with pytest.raises(InputError, match="is not a fewpatch model"):
        train(data[0], data[1], recipe=tiny.recipe())
    assert data[1].read_bytes() == before
    model = train(data[0], tmp_path / "m", recipe=tiny.recipe()).path
    with pytest.raises(InputError, match="is not a fewpatch encoder"):
        pretrain(data[0], model, recipe=tiny.recipe("weak"))
    with exclusive(tmp_path / ".m.lock", model), pytest.raises(InputError, match="another fewpatch command"):
        train(data[0], model, recipe=tiny.recipe())


@pytest.mark.slow
def test_two_ranks_give_the_gradients_of_one_process(data, tmp_path):
    """Adam's first moment after one step is a tenth of the gradient. The network has no batch norm."""
    script = tmp_path / "run.py"
    script.write_text(
        "import sys, json, os, safetensors.torch, fewpatch\n"
        "from fewpatch.training.finetune import step\n"
        "real = step.Step.__call__\n"
        "def recording(self, *arguments):\n"
        "    real(self, *arguments)\n"
        "    if self._calls == 1 and os.environ.get('RANK', '0') == '0':\n"
        "        state = self.optimiser.state_dict()['state']\n"
        "        moments = {str(i): s['exp_avg'].contiguous() for i, s in state.items()}\n"
        "        safetensors.torch.save_file(moments, sys.argv[2] + '.moments')\n"
        "step.Step.__call__ = recording\n"
        "fewpatch.train(sys.argv[1], sys.argv[2], validation=sys.argv[1], recipe='pi', backbone='test_vit', steps=3,\n"
        "    device='cpu', changes=json.loads(sys.argv[3]))\n"
    )
    changes = json.dumps({"loop.batch": 8, "loop.precision": "float32", "encoder.input_px": [32, 32]})
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", port]
    for launcher, name in ([], "one"), (torchrun, "two"):
        subprocess.run([sys.executable, *launcher, script, data[0], tmp_path / name, changes], check=True, timeout=200)
    one, two = (safetensors.torch.load_file(tmp_path / f"{name}.moments") for name in ("one", "two"))
    assert max(moment.abs().max() for moment in one.values()) > 1e-3
    torch.testing.assert_close(one, two, atol=1e-6, rtol=1e-3)
    assert load_model(tmp_path / "two").provenance["steps"] == 3


@pytest.mark.slow
def test_an_encoder_that_saw_the_data_makes_the_estimate_optimistic(data, tmp_path, caplog):
    encoder = pretrain(data[0], tmp_path / "e", recipe=tiny.recipe("weak"), patch_size=16, steps=1).path
    assert "If the folders are classes" in caplog.text
    assert "optimistic" in train(data[1], tmp_path / "m", init=encoder).estimate.caveat
    assert not train(tiny.write_patches(tmp_path / "new", seed=1)[1], tmp_path / "m", init=encoder).estimate.caveat


def test_a_list_of_doubts_is_kept_once_someone_has_typed_in_it(data, tmp_path):
    data[1].write_text(data[1].read_text().replace("dark/0.png,dark", "dark/0.png,pale"))

    def doubts():
        return train(data[1], tmp_path / "m", recipe=tiny.recipe()).doubtful_path

    first = doubts()
    assert doubts() == first and "dark/0.png" in first.read_text()
    first.write_text("checked")
    assert doubts() == doubts() != first and first.read_text() == "checked"


def test_the_cap_on_training_tiles_leaves_validation_whole(tmp_path):
    taught, held_out = (made.annotated_slide(tmp_path / f"{seed}.tif", seed=seed) for seed in range(2))
    options = {"recipe": tiny.recipe(), "patch_size": 64, "slide_options": SlideOptions(max_per_class=3)}
    trained = train(taught, tmp_path / "m", validation=held_out, **options)
    assert trained.model.provenance["labels"] == {"a": 3, "b": 3}
    assert trained.estimate.patches == len(made.cells("ab"))


def test_a_damaged_unlabelled_tile_teaches_nothing(data, tmp_path, monkeypatch):
    monkeypatch.setattr("fewpatch.patches.sources.slides.MAX_CHECKED_TILES", 0)  # so that it is found only when read
    slide = made.corrupt_tile(made.write_slide(tmp_path / "pool.tif"), 128, 64)
    pools, real = [], FeatureSet.fit_projection
    monkeypatch.setattr(FeatureSet, "fit_projection", lambda known, *rows: pools.append(known) or real(known, *rows))
    train(data[0], tmp_path / "m", recipe=tiny.recipe(), mpp=0.5, unlabelled=slide)
    offered, used = load(slide, size_px=32, tiles="all").table, pools[-1].patches.table
    assert offered[~offered["key"].isin(used["key"])][["x", "y"]].to_numpy().tolist() == [[128, 64]]


def test_data_that_would_go_unused_is_refused(data, tmp_path):
    with pytest.raises(InputError, match="cannot use --unlabelled"):
        train(data[0], tmp_path / "m", recipe=tiny.recipe("paper-crc"), unlabelled=data[0])
    with pytest.raises(InputError, match="validation data has no labels"):
        train(data[0], tmp_path / "m", recipe=tiny.recipe("pi"), validation=data[0] / "pink")


def test_several_data_train_as_one_and_namesakes_stay_apart(tmp_path):
    folders = [made.annotated_slide(tmp_path / f"P{seed}" / "HE.tif", seed=seed).parent for seed in range(2)]
    (tmp_path / "more.csv").write_text("path,x,y,label\nP0/HE.tif,70,70,A\nP1/HE.tif,64,64,a\n")
    options = {"recipe": tiny.recipe(), "patch_size": 64}
    trained = train([*folders, tmp_path / "more.csv"], tmp_path / "m", **options)
    assert trained.model.provenance["labels"] == {"a": 2 * len(made.cells("a")) + 1, "b": 2 * len(made.cells("b"))}
    assert "by slide in 2 folds" in str(trained.estimate)


def test_the_command_and_the_function_draw_the_same_tiles_for_a_seed(tmp_path):
    slide = made.annotated_slide(tmp_path / "a.tif", ["a" * 24, "b" * 24] * 2)  # over 2,000 tiles of 8 px a class
    keys = [open_data(slide, DataOptions(None, FieldOfView(8), seed=seed)).key for seed in (3, 3, 4)]
    assert keys[0] == keys[1] != keys[2]
    assert load(slide, size_px=8, slide_options=SlideOptions(seed=3)).key == keys[0]
