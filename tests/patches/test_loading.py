import pickle
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewpatch.commands.load import load
from fewpatch.errors import InputError
from fewpatch.inference.model_data import open_for_model
from fewpatch.maps.cohort import list_cohort
from fewpatch.patches import readers as decode
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources import slide_places
from fewpatch.storage.outputs import output_folder


def save(path, width=16, height=None, pixels=None):
    """Write noise that differs from file to file, and return it."""
    if pixels is None:
        rng = np.random.default_rng(list("/".join(path.parts[-2:]).encode()))
        pixels = rng.integers(0, 256, (height or width, width, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels


def sheet(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def everything(patches):
    return patches.read(range(len(patches)))


def find_slides(data):
    cohort, _ = list_cohort(data, DataOptions(), Problems("", skip_bad=True))
    return list(map(Path, cohort.get("source", ())))


def for_model(patches, mpp):
    model = SimpleNamespace(encoder=None, size_px=patches.size_px, mpp=mpp, classes=("a", "b"))
    return open_for_model(patches, DataOptions(), model)


def told(patches, words):
    return sum(words in problem.message for problem in patches.problems)


@pytest.fixture
def data(tmp_path):
    for name in ("a/0.png", "a/1.png", "b/0.png", "b/deep/1.TIF"):
        save(tmp_path / "my dätä" / name)
    return tmp_path / "my dätä"


def test_class_folders(data):
    patches = load(data)
    assert patches.table["id"].tolist() == ["a/0.png", "a/1.png", "b/0.png", "b/deep/1.TIF"]
    assert (patches.classes, patches.targets.tolist()) == (("a", "b"), [0, 0, 1, 1])
    assert (patches.size_px, patches.mpp, patches.group_by, patches.problems) == (16, None, None, ())
    assert np.array_equal(patches.read([3])[0], Image.open(data / "b/deep/1.TIF"))
    assert find_slides(data) == []


def test_a_flat_folder_and_one_image_are_unlabelled(data):
    assert load(data / "a").targets.tolist() == [-1, -1]
    assert load(data / "a/0.png").table["id"].tolist() == ["0.png"]


def test_clutter_changes_nothing(data):
    clean = load(data)
    for name in (".ipynb_checkpoints/0.png", "a/.hidden/0.png", "__MACOSX/a/0.png", "out/heatmap.png"):
        save(data / name)
    for name in (".DS_Store", "a/._0.png", "b/Thumbs.db", "out/.fewpatch-outputs"):
        (data / name).write_bytes(bytes(64))
    assert (load(data).key, load(data).problems) == (clean.key, ())


def test_oddities_are_told_and_logged(data, caplog):
    (data / "empty").mkdir()
    save(data / "loose.png")
    save(data / "train/grey.png", pixels=np.full((16, 16), 9, np.uint8))
    patches = load(data)
    assert patches.classes == ("a", "b", "train")
    assert [told(patches, words) for words in ("in empty", "loose.png", "no colour", "are splits")] == [1] * 4
    assert caplog.messages == list(map(str, patches.problems))


def test_bad_data_is_named(tmp_path):
    (tmp_path / "a.zip").touch()
    for path, message in (tmp_path / "no", "no such file"), (tmp_path, "no images"), (tmp_path / "a.zip", "unpack"):
        with pytest.raises(InputError, match=message):
            load(path)
    with pytest.raises(InputError, match="--mpp 500"):
        load(tmp_path, mpp=500)


@pytest.mark.parametrize("kept", [0, 400])
def test_an_unreadable_image_stops_the_load_or_is_counted(data, kept):
    (data / "a/0.png").write_bytes((data / "a/0.png").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"1 file cannot be read.*0\.png"):
        load(data)
    patches = load(data, skip_bad=True)
    assert (len(patches), patches.failed, told(patches, "0.png")) == (3, 1, 1)
    assert np.array_equal(patches.read([0])[0], Image.open(data / "a/1.png"))


def test_equal_pixels_under_two_labels_are_left_out(data):
    save(data / "b/copy.tif", pixels=np.asarray(Image.open(data / "a/0.png")))
    save(data / "a/copy.bmp", pixels=np.asarray(Image.open(data / "a/1.png")))
    patches = load(data)
    assert patches.table["id"].tolist() == ["a/1.png", "a/copy.bmp", "b/0.png", "b/deep/1.TIF"]
    assert patches.table["key"].nunique() == 3
    assert told(patches, "2 patches") == told(patches, "a/0.png (a), b/copy.tif (b)") == 1


@pytest.mark.parametrize("field", [{}, {"size_px": 8, "at_mpp": 0.8}, {"size_px": 8, "whole": True}])
def test_streaming_gives_the_same_patches(data, monkeypatch, field):
    save(data / "a/wide.png", 40, 16)
    kept = load(data, mpp=0.5, **field)
    monkeypatch.setattr(decode, "MAX_KEPT_BYTES", 0)
    streamed = load(data, mpp=0.5, **field)
    rows = [4, 0, 3, 2, 3]
    assert streamed.key == kept.key
    assert np.array_equal(pickle.loads(pickle.dumps(streamed)).read(rows), kept.read(rows))
    assert streamed.read([]).shape == kept.read([]).shape
    save(data / "a/0.png", 9)
    kept.read([0])
    with pytest.raises(InputError, match="changed"):
        streamed.read([0])


def test_the_centre_is_cropped_and_two_percent_is_not_resampled(tmp_path):
    pixels = save(tmp_path / "a.png", 31, 20)
    patches = load(tmp_path, mpp=0.495, size_px=10, at_mpp=0.5)
    assert np.array_equal(patches.read([0])[0], pixels[5:15, 10:20])
    assert (patches.mpp, told(patches, "cropped 1"), told(patches, "resampled")) == (0.5, 1, 0)


@given(st.integers(130, 200), st.integers(130, 200), st.sampled_from([0.25, 0.37, 0.5, 0.97, 2.0]))
def test_a_micron_stays_a_micron(tmp_path_factory, width, height, mpp):
    """Red and green rise by 4 for each micron right of and below the centre."""
    y, x = np.mgrid[:height, :width] + 0.5
    ramps = np.dstack([128 + 4 * mpp * (x - width / 2), 128 + 4 * mpp * (y - height / 2), 0 * x])
    save(path := tmp_path_factory.getbasetemp() / "ramp.png", pixels=ramps.round().clip(0, 255).astype(np.uint8))
    patch = load(path, mpp=mpp, size_px=40, at_mpp=0.75).read([0])[0]
    expected = 128 + 4 * 0.75 * (np.arange(40) - 19.5)
    assert np.abs(patch[..., 0] - expected).max() <= 1.5
    assert np.abs(patch[..., 1] - expected[:, None]).max() <= 1.5


def test_shrinking_is_antialiased(tmp_path):
    save(tmp_path / "a.png", pixels=np.tile(np.uint8([[0], [255]]), (48, 24, 3)))
    assert np.abs(load(tmp_path, mpp=0.25, size_px=8, at_mpp=0.75).read([0]) - 127.5).max() < 8


def test_keys_follow_the_pixels_that_are_read(data):
    keys = [set(load(data, mpp=mpp, size_px=8, at_mpp=0.5).table["key"]) for mpp in (0.5, 0.25)]
    assert not keys[0] & keys[1]


def test_an_unknown_resolution_is_told_once_and_never_guessed(data):
    ours, theirs = load(data, size_px=16, at_mpp=1.0), load(data, size_px=16, mpp=1.0)
    assert (ours.mpp, theirs.mpp) == (None, 1.0)
    assert told(ours, "as they are") == told(for_model(theirs, None), "as they are") == 1
    assert not told(for_model(theirs, 1.0), "as they are")
    assert np.array_equal(everything(ours), everything(load(data)))


def test_a_stated_resolution_beats_the_option_and_a_sheet_beats_both(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", save(tmp_path / "a.tif"), resolution=(4e4, 4e4), resolutionunit="CENTIMETER")
    assert load(tmp_path).mpp == load(tmp_path, mpp=1.0).mpp == 0.25
    assert told(load(tmp_path, mpp=1.0), "only for files that state no") == 1
    assert load(sheet(tmp_path / "s.csv", "path;label;mpp\na.tif;x;0,495\n"), mpp=1.0).mpp == 0.495


def test_small_patches_are_counted(data):
    save(data / "a/low.png", 16, 8)
    save(data / "b/small.png", 12)
    with pytest.raises(InputError, match=r"2 images cannot fill a field of 16 px: a/low.png.*8 fits all"):
        load(data)
    patches = load(data, skip_bad=True)
    assert (len(patches), patches.failed, told(patches, "too small")) == (4, 2, 2)
    with pytest.raises(InputError, match="6 images"):
        load(data, mpp=0.25, size_px=16, at_mpp=0.5)


def test_whole_images_of_one_size_stay_whole(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.png", 100)
    patches = load(tmp_path, whole=True, mpp=0.5, at_mpp=1.0, size_px=20)
    assert (len(patches), patches.size_px) == (2, 50)


def test_whole_images_of_mixed_sizes_are_covered_by_squares(tmp_path):
    save(tmp_path / "x/small.png", 40)
    wide = save(tmp_path / "y/wide.png", 100, 42)
    patches = load(tmp_path, whole=True, size_px=20)
    assert patches.table["id"].tolist() == ["x/small.png", "y/wide.png@0,1", "y/wide.png@30,1", "y/wide.png@60,1"]
    assert (patches.table["source"].nunique(), patches.targets.tolist()) == (2, [0, 1, 1, 1])
    assert np.array_equal(patches.read([3])[0], wide[1:41, 60:])


def test_a_patch_set_is_fitted_like_its_files(data):
    field = {"size_px": 8, "at_mpp": 0.8}
    patches = load(data, mpp=0.5).take([3, 1])
    refitted, direct = load(patches, **field), load(data, mpp=0.5, **field).take([3, 1])
    assert refitted.key == direct.key
    assert np.array_equal(everything(refitted), everything(direct))
    assert load(patches).reader is patches.reader


def test_a_sheet_with_untidy_paths_and_labels(data):
    nfd = unicodedata.normalize("NFD", "Tumör")
    rows = f"a\\0.png,Tumör,007\n.\\A\\1.PNG, {nfd} ,7\nC:\\old\\b\\0.png,TUMÖR,7\nb/deep/1,,7\n"
    patches = load(sheet(data / "s.csv", "path,label,slide\n" + rows))
    assert patches.table["source"].tolist() == load(data).table["source"].tolist()
    assert (patches.classes, patches.targets.tolist()) == (("Tumör",), [0, 0, 0, -1])
    assert patches.table["slide"].tolist() == ["007", "7", "7", "7"]
    assert told(patches, "'TUMÖR' as 'Tumör'") == told(patches, "1 absolute path") == 1


@pytest.mark.parametrize("folder", ["", "train", "train_labels"])
def test_kaggle_sheets(tmp_path, folder):
    for name in ("007.tif", "7.tif", "1e5.x.tif"):
        save(tmp_path / folder / name)
    patches = load(sheet(tmp_path / "train_labels.csv", "id,label\n007,0\n7,1\n1e5.x,1\n"))
    assert (patches.classes, patches.table["key"].nunique()) == (("0", "1"), 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na/0.png,a\nTotal,1\n", r"Total \(line 3\)"),
        ("path,label\n,a\n", "an empty path"),
        ("path,label\n", "no rows"),
        ("picture,label\na/0.png,a\n", "headed path"),
        ("path,mpp\na/0.png,1\na/0.png,2\n", "line 3: a/0.png already has another mpp"),
        ("path,label\nC:/P1/a/0.png,a\nC:/P2/a/0.png,b\n", "could be C:/P1"),
        ("path,mpp\na/0.png,20x\n", "line 2: mpp is '20x'"),
        ("path,label\na/0,a\n", "could be"),
    ],
)
def test_bad_rows_are_named(data, text, message):
    save(data / "a/0.bmp")
    with pytest.raises(InputError, match=message):
        load(sheet(data / "s.csv", text))


def test_ids_given_for_some_rows_still_group(data):
    rows = "a/0.png,a,1,P\na/1.png,a,1,\nb/0.png,b,2,\nb/deep/1.TIF,b,,\n"
    patches = load(sheet(data / "s.csv", "path,label,slide,patient\n" + rows))
    assert patches.group_by == "patient"
    assert patches.table["patient"].tolist() == ["P", "P", "(slide 2)", "(unknown)"]
    assert told(patches, "no patient is given for 2") == told(patches, "no slide is given for 1") == 1


def test_a_patients_sheet(data):
    labels = sheet(data / "s.csv", "path,label,slide\na/0.png,a,007\nb/0.png,b,7\n")
    patches = load(labels, patients=sheet(data / "p.csv", "Slide;Case\n7;P1\n007;P2\n"))
    assert patches.table["patient"].tolist() == ["P2", "P1"]
    for rows, message in ("8,P\n", "none of the data's slides"), ("7,P\n7,Q\n", "line 3.*could be the slide of"):
        with pytest.raises(InputError, match=message):
            load(labels, patients=sheet(data / "p.csv", "slide,patient\n" + rows))


def pcam(folder, split):
    stem = folder / f"camelyonpatch_level_2_split_{split}"
    pixels = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), dtype=np.uint8)
    for name, values in ("x", pixels), ("y", np.uint8([0, 1, 1, 0, 0, 1]).reshape(6, 1, 1, 1)):
        with h5py.File(f"{stem}_{name}.h5", "w") as file:
            file[name] = values
    sheet(folder / f"{stem.name}_meta.csv", ",coord_y,wsi\n" + "".join(f"{i},9,wsi_{i // 3}\n" for i in range(6)))
    return pixels


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_pcam(tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(decode, "MAX_KEPT_BYTES", kept_bytes)
    pixels = pcam(tmp_path, "train")
    patches = pickle.loads(pickle.dumps(load(tmp_path)))
    assert (patches.classes, patches.mpp, patches.problems) == (("normal", "tumor"), 0.97, ())
    assert (patches.targets.tolist(), patches.groups.tolist()) == ([0, 1, 1, 0, 0, 1], [0, 0, 0, 1, 1, 1])
    assert np.array_equal(patches.read([5, 1, 2, 5]), pixels[[5, 1, 2, 5]])
    assert patches.read([]).shape == (0, 16, 16, 3)
    assert np.array_equal(everything(load(tmp_path, size_px=8, at_mpp=0.97)), pixels[:, 4:12, 4:12])
    assert find_slides(tmp_path) == []


def test_pcam_mistakes_are_named(tmp_path):
    pcam(tmp_path, "train"), pcam(tmp_path, "test")
    x, y, meta = (tmp_path / f"camelyonpatch_level_2_split_test_{end}" for end in ("x.h5", "y.h5", "meta.csv"))
    sheet(meta, "wsi\none\n")
    for path, message in (tmp_path, r"test_x\.h5.*train_x\.h5"), (y, "no array named x"), (x, "1 rows for 6"):
        with pytest.raises(InputError, match=message):
            load(path)
    meta.unlink(), y.unlink()
    assert told(load(x), "is not beside it") == 2
    x.write_bytes(x.read_bytes()[:999])
    with pytest.raises(InputError, match="Download it again"):
        load(x)


@pytest.fixture
def slides(tmp_path):
    """Two slides of pink noise at 0.5 µm/px, 8 by 4 patches of 32 px each."""
    for seed, name in enumerate(("one", "two")):
        pixels = np.random.default_rng(seed).integers((170, 70, 150), (220, 120, 200), (128, 256, 3), np.uint8)
        tags = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels, tile=(64, 64), **tags)
    return tmp_path


def test_a_folder_of_slides_finds_its_patients(slides):
    sheet(slides / "patients.csv", "slide,patient\none,P1\nscans\\two.tif,P2\n")
    patches = load(slides, size_px=32, tiles="all")
    assert patches.table.groupby("patient").size().to_dict() == {"P1": 32, "P2": 32}


def test_a_damaged_slide_fails_and_a_thumbnail_is_ignored(slides, caplog):
    for name in ("one", "two"):
        tifffile.imwrite(slides / f"{name}.tif", np.zeros((64, 1024, 3), np.uint8), tile=(64, 64))
    (slides / "cut.tif").write_bytes(b"II*\0" + b"\xff" * 999_999)
    save(slides / "thumbnail.png")
    assert [path.name for path in find_slides(slides)] == ["cut.tif", "one.tif", "two.tif"]
    assert "thumbnail.png" in caplog.text


def test_a_large_image_among_patches_is_a_patch(data):
    save(data / "a/long.png", 2100, 16)
    assert (find_slides(data), len(load(data))) == ([], 5)


def test_a_table_of_slides_labels_them_and_not_their_tiles(slides):
    labels = sheet(slides / "s.csv", "path,label,patient\none,tumor,P1\ntwo.tif,normal,P2\n")
    patches = load(labels, size_px=32)
    sizes = patches.table.groupby(["slide", "slide_label", "patient"]).size()
    assert not patches.classes
    assert sizes.to_dict() == {("one", "tumor", "P1"): 32, ("two", "normal", "P2"): 32}
    assert [path.name for path in find_slides(labels)] == ["one.tif", "two.tif"]


def test_a_sheet_may_mix_positions_and_images(slides):
    image = save(slides / "p.png", 32)
    labels = sheet(slides / "s.csv", "path,label,x,y,slide\np.png,a,7,7,one\ntwo.tif,b,64,32,\n")
    patches = load(labels, mpp=0.5)
    assert np.array_equal(patches.read([1, 0]), [tifffile.imread(slides / "two.tif")[32:64, 64:96], image])
    assert patches.table["x"].tolist() == [-1, 64]
    assert find_slides(labels) == []


def test_a_position_off_its_slide_costs_only_that_slide(slides):
    labels = sheet(slides / "s.csv", "path,label,x,y\none.tif,a,9000,0\ntwo.tif,b,64,32\n")
    with pytest.raises(InputError, match="9000"):
        load(labels, size_px=32)
    patches = load(labels, size_px=32, skip_bad=True)
    assert (len(patches), patches.failed) == (1, 1)


def test_whole_slides_give_a_spread_of_double_tiles(slides, monkeypatch):
    monkeypatch.setattr(slide_places, "MAX_WHOLE_TILES_PER_SLIDE", 4)
    patches = load(slides, whole=True, size_px=16)
    assert (patches.size_px, patches.table["slide"].tolist()) == (32, ["one"] * 4 + ["two"] * 4)
    assert patches.key == load(slides, whole=True, size_px=16).key


def test_refitted_tiles_keep_their_place_on_the_slide(slides):
    patches = load(load(slides / "one.tif", size_px=32, tiles="all"), size_px=16, at_mpp=0.5)
    x, y, extent = patches.table[["x", "y", "extent"]].iloc[9]
    assert np.array_equal(patches.read([9])[0], tifffile.imread(slides / "one.tif")[y : y + extent, x : x + extent])


def test_real_tissue(shared):
    patches = load(shared / "pcam" / "test", mpp=0.97)
    assert (np.bincount(patches.targets).tolist(), patches.size_px) == ([250, 250], 96)


def test_slides_of_one_name_keep_their_own_patients(slides):
    for folder, name in ("P1", "one"), ("P2", "two"):
        (slides / folder).mkdir()
        (slides / folder / "HE.tif").write_bytes((slides / f"{name}.tif").read_bytes())
    sheet(slides / "patients.csv", "slide,patient\nP1/HE.tif,first\nD:\\scans\\P2\\HE.tif,second\n")
    table = load(slides, size_px=32, tiles="all").table
    table = table[table["id"].str.contains("HE")]
    assert set(zip(table["id"].str[:2], table["patient"], strict=True)) == {("P1", "first"), ("P2", "second")}
    sheet(slides / "patients.csv", "slide,patient\nHE.tif,first\nHE.tif,second\n")
    with pytest.raises(InputError, match="could be the slide of first, second"):
        load(slides, size_px=32, tiles="all")


def test_a_patient_in_two_spellings_is_one_patient(slides):
    sheet(slides / "patients.csv", "slide,patient\none,P1\ntwo,p1\n")
    assert set(load(slides, size_px=32, tiles="all").table["patient"]) == {"P1"}


def test_a_single_slide_finds_the_patients_beside_it(slides):
    sheet(slides / "patients.csv", "slide,patient\none,P1\ntwo,P2\n")
    assert set(load(slides / "two.tif", size_px=32, tiles="all").table["patient"]) == {"P2"}


def test_data_beside_results_is_still_data(tmp_path):
    save(tmp_path / "a" / "0.png")
    save(tmp_path / "b" / "0.png")
    with output_folder(tmp_path / "b", "inspect", ["picture.png"]) as folder:
        save(folder / "picture.png")
    assert load(tmp_path).table["id"].tolist() == ["a/0.png", "b/0.png"]


def test_a_bigtiff_suffix_is_a_slide(slides):
    path = (slides / "one.tif").rename(slides / "one.btf")
    assert find_slides(slides) == [path, slides / "two.tif"]
    assert len(load(path, size_px=32, tiles="all")) == 32


@pytest.mark.parametrize(("own_mpp", "model_mpp"), [(None, 0.5), (None, None), (0.5, None)])
def test_larger_patches_are_not_cropped_for_a_model_unless_both_resolutions_are_known(data, own_mpp, model_mpp):
    def open_at(size_px, options):
        return open_for_model(
            data, options, SimpleNamespace(encoder=None, size_px=size_px, mpp=model_mpp, classes=("a", "b"))
        )

    for options in DataOptions(own_mpp), DataOptions(own_mpp).for_pool():
        with pytest.raises(InputError, match=r"crop or to shrink 4 images to 8 px.*--mpp"):
            open_at(8, options)
        assert np.array_equal(everything(open_at(16, options)), everything(load(data)))


def test_a_crop_that_was_asked_for_needs_no_resolution_but_resampling_does(data):
    options = DataOptions(field_of_view=FieldOfView(8))
    assert np.array_equal(everything(open_data(data, options.at(8, None))), everything(load(data))[:, 4:12, 4:12])
    for field in {}, {"whole": True, "size_px": 8}:
        with pytest.raises(InputError, match="cannot be brought to 1 µm/px"):
            load(data, at_mpp=1.0, **field)


def test_a_full_stop_or_wide_letters_make_no_new_class(data):
    labels = sheet(data / "s.csv", "path,label\na/0.png,ab\na/1.png,ab\nb/0.png,ab.\nb/deep/1.TIF,\uff41\uff42\n")
    assert load(labels).classes == ("ab",)
