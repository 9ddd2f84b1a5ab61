"""Changes are applied once, and can be undone and redone by the tab that made them."""

import os
import signal
import threading
import webbrowser

import made_slides
import pytest
import tiny
from viewing import opened

from fewpatch.commands.view import view


def list_classes(viewer):
    return {one["name"]: one["count"] for one in viewer.get("state").json()["classes"] if not one["deleted"]}


def test_a_repeat_is_not_applied_again_even_after_a_restart(slides):
    with opened(slides) as viewer:
        row, identity = viewer.row(64, 64), viewer.get("setup").json()["identity"]
        changes = [
            ("add", {"id": "1", "name": "a"}),
            ("label", {"id": "2", "target": 0, "rows": [row]}),
            ("undo", {"id": "3", "of": "2"}),
            ("redo", {"id": "4", "of": "2"}),
        ]
        for kind, fields in [*changes, *changes[:3]]:
            reply = viewer.change(kind, **fields)
        assert reply["state"]["version"] == 4 and viewer.labels() == {"one.tif@64,64": "a"}
        viewer.label("b", row)
    with opened(slides) as viewer:
        assert viewer.get("setup").json()["identity"] == identity
        for kind, fields in changes[:3]:
            assert viewer.change(kind, **fields)["change"]["id"] == fields.get("of", fields["id"])
        assert viewer.labels() == {"one.tif@64,64": "b"} and list(list_classes(viewer)) == ["a", "b"]
    with opened(slides, size_px=48) as viewer:
        assert viewer.get("setup").json()["identity"] != identity


def test_undo_says_what_and_where_and_leaves_other_tabs_alone(slides):
    with opened(slides) as viewer:
        rows = [viewer.row(64, 64, slide=1), viewer.row(96, 128, slide=1)]
        first = viewer.label("a", *rows)
        stroke = viewer.paint("a", [[200, 100], [300, 100]], 10)
        rename = viewer.change("rename", target=0, name="tumour")["change"]["id"]
        refused = viewer.send("undo", of=first, tab="another")
        assert refused.status_code == 400 and "another tab" in refused.json()["detail"]
        assert viewer.undo("never sent") is None and viewer.undo(rename)["text"] == "Renamed a to tumour"
        undone = viewer.undo(stroke)
        assert (undone["text"], undone["slide"], undone["box"]) == ("Painted a on one", 0, [190, 90, 120, 20])
        assert list_classes(viewer) == {"a": 2}
        undone = viewer.undo(first)
        assert (undone["text"], undone["rows"], undone["box"]) == (
            "Labelled 2 patches a on two",
            rows,
            [64, 64, 64, 96],
        )
    with opened(slides) as viewer:
        assert not viewer.redo(first)["undone"] and list_classes(viewer) == {"a": 2}


def test_classes_are_merged_and_deleted_and_come_back(tmp_path):
    slide = made_slides.annotated_slide(tmp_path / "one.tif")
    with opened(slide) as viewer:
        viewer.label("c", viewer.row(64, 64))
        colours = [one["colour"] for one in viewer.get("state").json()["classes"]]
        merge = viewer.change("merge", target=0, into=1)["change"]
        assert merge["text"] == "Merged a into b" and list_classes(viewer) == {"b": 43, "c": 1}
        late = viewer.change("label", target=0, rows=[viewer.row(64, 64)])["change"]  # it had waited in a queue
        assert list_classes(viewer) == {"b": 44, "c": 0}
        viewer.undo(late["id"])
        delete = viewer.change("delete", target=1)["change"]["id"]
        assert list_classes(viewer) == {"c": 1} and viewer.get("slides/0/shapes").json()["shapes"] == []
        assert "deleted" in viewer.send("label", target=1, rows=[0]).json()["detail"]
        added = viewer.change("add", name="B")["change"]["id"]
        assert "already a class" in viewer.send("undo", of=delete).json()["detail"]
        viewer.undo(added)
    with opened(slide) as viewer:
        assert list_classes(viewer) == {"c": 1} and "deleted here" in " ".join(viewer.get("setup").json()["notes"])
        viewer.undo(delete)
        viewer.undo(merge["id"])
        assert list_classes(viewer) == {"a": 19, "b": 24, "c": 1}
        assert [one["colour"] for one in viewer.get("state").json()["classes"]][:3] == colours


def test_a_class_that_another_tab_uses_is_not_undone(slides):
    with opened(slides) as viewer:
        added = viewer.change("add", name="a")["change"]["id"]
        viewer.change("label", target=0, rows=[0], tab="another")
        assert viewer.send("undo", of=added).status_code == 400 and list_classes(viewer) == {"a": 1}


def test_two_slides_of_one_name_are_told_apart(tmp_path):
    for seed, case in enumerate(["P1", "P2"]):
        made_slides.write_slide(tmp_path / case / "HE.svs", made_slides.picture(seed=seed))
    with opened(tmp_path) as viewer:
        assert [slide["name"] for slide in viewer.get("setup").json()["slides"]] == ["P1_HE.svs", "P2_HE.svs"]


@pytest.mark.slow
def test_misfiled_patches_are_listed_and_a_suggestion_does_not_name_its_folder(tmp_path):
    folder, _ = tiny.write_patches(tmp_path / "patches", per_class=12)
    (folder / "dark" / "0.png").rename(folder / "pink" / "stray.png")
    with opened(folder) as viewer:

        def find(**query):
            return viewer.get("patches", **query).json()

        doubted = find(only="doubtful")["patches"][0]
        assert (doubted["name"], doubted["label"], doubted["likeliest"]) == ("pink/stray.png", 2, 0)
        predicted = find(only="predicted", target=0)
        assert predicted["total"] == 12 and doubted in predicted["patches"]
        viewer.label(None, doubted["row"])
        (suggested,) = viewer.get("suggestions").json()["patches"]
        assert suggested["row"] == doubted["row"] and "pink" not in suggested["name"] and not suggested["likeliest"]
        viewer.change("skip", rows=[doubted["row"]])
        assert [patch["row"] for patch in find(only="skipped")["patches"]] == [doubted["row"]]
        viewer.label("dark", doubted["row"])
        assert find(only="skipped")["total"] == 0 and "agree" in find(only="doubtful")["note"]
        pages = [find(start=start, count=10) for start in (-10, 30, 40, 10**30)]
        assert [(page["start"], len(page["patches"])) for page in pages] == [(0, 10), (30, 6), (30, 6), (30, 6)]


@pytest.mark.skipif(os.name == "nt", reason="Ctrl-C cannot be sent to one thread")
def test_ctrl_c_stops_it_cleanly(slides, monkeypatch, capsys):
    monkeypatch.setattr(webbrowser, "open", lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        viewed = view(slides, recipe=tiny.recipe(), patch_size=32, device="cpu")
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert "token=" in capsys.readouterr().out and "Your labels are kept in" in viewed.summary()
    running = {thread.name.removeprefix("fewpatch-") for thread in threading.enumerate()}
    assert running.isdisjoint(["server", "embedder", "tokens", "trainer"])
