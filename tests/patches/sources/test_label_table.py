"""Label tables that name slides. The slide is generated: 448 by 320 px at 0.5 µm/px, with tissue from (64, 64)."""

import numpy as np
import pytest
from made_slides import annotated_slide, picture, unscan, write_slide
from PIL import Image

from fewpatch.commands.load import load
from fewpatch.errors import InputError
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.sources.slides import reopen_slide
from fewpatch.patches.tables.writing import make_label_table
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import write_csv

QUPATH = "Image\tObject ID\tObject type\tName\tClassification\tParent\tROI\tCentroid X µm\tCentroid Y µm\tNum points\n"


@pytest.fixture
def table(tmp_path):
    write_slide(tmp_path / "s.tif")

    def write(text, name="labels.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def squares(patches):
    return patches.table[["x", "y", "extent"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("x,y,extent", "192,64,64"),
        ("x,y,extent", "192.000,64.000,64.000"),
        ("x,y,size", "192.000,64,64"),
        ("X (µm),Y (µm),extent", "96,32,64"),
        ("x_um,y_um,width_um,height_um", "96,32,32,32"),
        ("X [mm],Y [mm],Size [mm]", "0.096,0.032,0.032"),
        ("x_coord,y_coord,patch_size", "192,64,64"),
        ("left,top,width,height", "192,64,64,64"),
        ("left,top,right,bottom", "192,64,256,128"),
        ("xmin,xmax,ymin,ymax", "192,256,64,128"),
        ("minx,miny,maxx,maxy", "192,64,256,128"),
        ("x0,y0,x1,y1", "192,64,256,128"),
        ("x1,y1,x2,y2", "192,64,256,128"),
        ("bbox_x,bbox_y,bbox_w,bbox_h", "176,64,96,64"),
        ("cx,cy,w,h", "224,96,64,64"),
        ("x (centre),y (centre),extent", "224,96,64"),
        ("topLeftX,topLeftY,tileSize,level", "192,64,64,0"),
        ("tile_x_px,tile_y_px,extent", "192,64,64"),
        ("x,y,extent,x_um,y_um,cx,cy", "192,64,64,1,1,1,1"),
    ],
)
def test_every_spelling_of_one_square(table, headings, cells):
    patches = load(table(f"slide,label,{headings}\ns,b,{cells}\n"))
    assert (squares(patches), patches.size_px, patches.mpp) == ([[192, 64, 64]], 64, 0.5)
    assert np.array_equal(patches.read([0])[0], picture()[64:128, 192:256])


@pytest.mark.parametrize(
    ("headings", "cells", "corner", "region"),
    [
        ("center_x,center_y", "224,96", [208, 80], "point 0"),
        ("Centroid X px,Centroid Y px,extent", "224,96,NA", [208, 80], "point 0"),
        ("Centroid X µm,Centroid Y µm", "112.125,48.125", [208, 80], "point 0"),
        ("x,y", "224,96", [224, 96], ""),
    ],
)
def test_a_position_with_no_size(table, headings, cells, corner, region):
    patches = load(table(f"slide,label,{headings}\ns,b,{cells}\n"), size_px=32)
    assert (squares(patches), patches.table["region"].tolist()) == ([[*corner, 32]], [region])


@pytest.mark.parametrize(
    ("headings", "rows", "message"),
    [
        ("x,y", ["64,64", ","], "line 3: this label has no position"),
        ("x,y", ["64,64", "NA,#N/A"], "line 3: this label has no position"),
        ("x,y", ["64,64", "-1,-1"], "line 3: this label has no position"),
        ("x,y", ["64,"], "line 2: only one of x and y"),
        ("x,y", ['"12,800",5'], "could be 12.8 or 12800"),
        ("x,y", ["left,5"], "x is 'left'"),
        ("x,y", ["-5,5"], "x is '-5'"),
        ("x,y,cx,cy", [",,64,64"], "'cx' looks like a position"),
        ("x", ["64"], "'x' looks like a position"),
        ("stageX,stageY", ["64,64"], "'stageX' looks like a position"),
        ("tile_x,tile_y", ["1,1"], "looks like a position"),
        ("centroid-0,centroid-1", ["64,64"], "looks like a position"),
        ("r,c", ["1,1"], "looks like a position"),
        ("row,col", ["1,1"], "looks like a position"),
        ("x (level 2),y (level 2)", ["16,16"], "looks like a position"),
        ("coords", ['"(64, 64)"'], "looks like a position"),
        ("across,down", ["64,64", "128,64"], "line 3: s is labelled again"),
        ("x,y,level", ["16,16,1"], "not be level 0's"),
        ("cx,cy", ["0.5,0.25"], "fractions"),
        ("x_um,y_um,width,height", ["32,32,64,64"], "one unit"),
        ("x_coord,y_coord,pos_x,pos_y", ["1,1,2,2"], "could place a patch"),
        ("xmin,ymin,xmax,ymax", ["64,64,32,128"], "no area"),
        ("x,y,extent", ["64,64,4"], "--patch-size"),
    ],
)
def test_a_doubtful_position_is_refused(table, headings, rows, message):
    with pytest.raises(InputError, match=message):
        load(table(f"slide,label,{headings}\n" + "".join(f"s,a,{row}\n" for row in rows)))


def test_thousands_that_would_fit_the_slide_are_not_guessed(table, tmp_path):
    write_slide(tmp_path / "long.tif", np.tile(picture()[64:128], (1, 5, 1)))
    with pytest.raises(InputError, match="could be 2 or 2000"):
        load(table("slide,label,x,y\nlong,a,2.000,0\n"), size_px=32)


def test_facts_about_a_slide_are_not_positions(table):
    headings = "location,center,Age (y),width,height,mpp_x,mpp_y,block,x,y"
    assert len(load(table(f"slide,label,{headings}\ns,a,colon,3,61,448,320,0.5,0.5,12_3,,\n"), size_px=64)) == 11


def test_qupaths_export_is_read_in_its_frame(table, tmp_path):
    path = write_slide(tmp_path / "scan.svs", description="Aperio Image Library\r\n448x320|MPP = 0.5")
    x, y = Slide(unscan(path, 64, 64, 384, 256)).qupath_origin
    rows = [
        f"scan.svs - Image0\t{number}\tAnnotation\t\t{label}\tImage\tRectangle\t{(224 - x) / 2}\t{(96 - y) / 2}\t\n"
        for number, label in enumerate(["Tumor", "Stroma: predicted", "Ignore*"])
    ]
    patches = load(table(QUPATH + "".join(rows), "measurements.tsv"), size_px=64)
    assert (squares(patches), patches.classes) == ([[192, 64, 64]], ("Tumor",))


def test_only_qupaths_headings_start_at_its_origin(table, monkeypatch):
    opened = Slide.__init__

    def open_with_bounds(slide, *args, **options):
        opened(slide, *args, **options)
        slide.qupath_origin = 64, 32

    monkeypatch.setattr(Slide, "__init__", open_with_bounds)
    for headings, corner in ("Centroid X µm,Centroid Y µm", [192, 64]), ("cx_um,cy_um", [128, 32]):
        assert squares(load(table(f"Image,Class,{headings}\ns.tif,b,80,32\n"), size_px=64)) == [[*corner, 64]]


@pytest.mark.parametrize(("shape", "points"), [("Points", "5"), ("Geometry", "")])
def test_a_centroid_does_not_stand_for_a_scattered_object(table, shape, points):
    with pytest.raises(InputError, match=r"line 2.*GeoJSON"):
        load(table(f"{QUPATH}s.tif\t1\tAnnotation\t\tTumor\tImage\t{shape}\t112\t48\t{points}\n"))


def test_qupaths_microns_are_refused_under_another_resolution(table):
    with pytest.raises(InputError, match="may rest on"):
        load(table("Image,Class,Centroid X µm,Centroid Y µm,mpp\ns.tif,b,80,32,0.25\n"), size_px=32)


def test_an_id_beside_a_slide_numbers_the_rows_unless_it_names_patches(table, tmp_path):
    write_slide(tmp_path / "1.tif", picture(seed=1))
    path = table("id,slide,x,y,label\n1,s,64,64,a\n2,s,192,64,b\n")
    assert load(path, size_px=64).table["id"].tolist() == ["s.tif@64,64", "s.tif@192,64"]
    for name in "34":
        Image.fromarray(picture(seed=int(name))[64:96, 64:96]).save(tmp_path / f"{name}.png")
    assert load(table("id,slide,x,y,label\n3,s,64,64,a\n4,s,?,big,b\n")).table["id"].tolist() == ["3", "4"]


def test_a_number_finds_its_file_without_its_zeros(table, tmp_path):
    write_slide(tmp_path / "007.tif")
    assert load(table("slide,x,y,label\n7,64,64,a\n")).table["slide"].tolist() == ["007"]
    with pytest.raises(InputError, match=r"no file was found for 1 row: 7 \(line 2\)"):
        load(table("slide,x,y,label\n7,64,64,a\n007,64,64,a\n"))
    write_slide(tmp_path / "07.tif")
    with pytest.raises(InputError, match="'7' could be"):
        load(table("slide,x,y,label\n7,64,64,a\n"))


def test_the_labelled_field_of_view_gives_way_to_options_and_leads_other_data(table, tmp_path):
    path = table("slide,x,y,extent,label\ns,64,64,96,a\n")
    assert (load(path, at_mpp=1.0).size_px, squares(load(path, size_px=32))) == (48, [[96, 96, 32]])
    outlined = annotated_slide(tmp_path / "more" / "t.tif", seed=1)
    assert open_data([outlined, path], DataOptions()).size_px == 96


def test_a_tables_mpp_beats_the_file_and_the_option_does_not(table, tmp_path):
    patches = load(table("slide,x,y,label,mpp\ns,64,64,a,0.25\ns,192,64,b,\n"), size_px=32, at_mpp=0.5)
    assert patches.table["extent"].tolist() == [64, 64]
    assert reopen_slide(patches, str(tmp_path / "s.tif")).mpp == 0.25
    bare = write_slide(tmp_path / "bare.tif", mpp=None)
    assert [load(path, mpp=0.25, size_px=32, tiles="all").mpp for path in (tmp_path / "s.tif", bare)] == [0.5, 0.25]


@pytest.mark.parametrize("stated", [0.5, 0.2527, 0.2431, None])
@pytest.mark.parametrize(("size_px", "at_mpp"), [(32, None), (50, None), (24, 0.97)])
def test_a_written_table_reads_back_as_the_same_patches(tmp_path, stated, size_px, at_mpp):
    write_slide(tmp_path / "s.tif", mpp=stated)
    patches = load(tmp_path, mpp=0.3, size_px=size_px, at_mpp=at_mpp, tiles="all").take([0, 1])
    rows = make_label_table(patches.table, tmp_path / "out.csv", patches)
    write_csv(tmp_path / "out.csv", rows)
    assert load(tmp_path / "out.csv").key == patches.key
    assert ("mpp" in rows) == (stated is None)
