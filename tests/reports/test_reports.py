import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from jinja2 import FileSystemLoader, UndefinedError
from matplotlib.figure import Figure
from PIL import Image

from fewpatch.reports import chart, contact_sheet, page, picture, write_report

AWKWARD = "<script>é 腫瘍 $\\frac$ {{ 7*7 }}"


def content(uri):
    return base64.b64decode(uri.partition(",")[2])


@pytest.fixture
def render(tmp_path, monkeypatch):
    templates = shutil.copytree(Path(page.__file__).with_name("templates"), tmp_path / "templates")
    monkeypatch.setattr(page, "PackageLoader", lambda package: FileSystemLoader(templates))

    def rendered(body, **values):
        source = '{% extends "base.html" %}{% block content %}' + body + "{% endblock %}"
        (templates / "page.html").write_text(source, encoding="utf-8")
        write_report(tmp_path / "report.html", "page.html", **{"title": "Title", **values})
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return rendered


def test_users_text_stays_text_and_the_page_stands_alone(render):
    page = render("{{ name }}", name=AWKWARD, title=AWKWARD, notice=AWKWARD)
    assert page.count("&lt;script&gt;é 腫瘍 $\\frac$ {{ 7*7 }}") == 4 and "<script" not in page
    assert "research use only" in page and not re.search(r"https?:|url\(|@import", page)


def test_filters_and_no_banner_without_a_notice(render):
    page = render(
        "{{ 0.12345|percent }} {{ none|percent }} {{ 12345|count }} {{ 0.5|decimals }} {{ (255, 0, 10)|rgb }}"
    )
    assert "12.3% – 12,345 0.500 #ff000a" in page and 'class="notice"' not in page


def test_a_misspelt_value_is_an_error(render):
    with pytest.raises(UndefinedError):
        render("{{ acuracy }}")


@pytest.mark.parametrize("colour", [(200, 90, 140), (200, 90, 140, 30)])
def test_a_picture_keeps_its_shape_colour_and_transparency(colour):
    pixels = np.full((10, 20, len(colour)), colour, np.uint8)
    assert np.allclose(np.asarray(Image.open(io.BytesIO(content(picture(pixels))))), pixels, atol=2)


@pytest.mark.filterwarnings("error")
def test_a_chart_keeps_users_words_and_its_own_powers_of_ten():
    figure = Figure()
    axes = figure.subplots()
    axes.bar(["a", f"tick {AWKWARD}"], [1, 1000], label=f"legend {AWKWARD}", log=True)
    axes.legend()
    svg = content(chart(figure)).decode()
    assert svg.count("&lt;script&gt;é 腫瘍 $\\frac$") == 2
    assert "mathdefault" not in re.sub(r"<!--.*?-->", "", svg)


def test_a_contact_sheet_keeps_order_and_captions_stay_in_their_cells():
    pixels = np.array([np.full((8, 8, 3), 40 * index, np.uint8) for index in range(5)])
    sheet = np.asarray(contact_sheet(pixels, ["W" * 500, "", "é", "d", "e"], columns=3))
    width, height = sheet.shape[1] // 3, sheet.shape[0] // 2
    middles = [sheet[index // 3 * height + 80, index % 3 * width + 80, 0] for index in range(6)]
    assert middles == [0, 40, 80, 120, 160, 255]
    captions = sheet[153:height]
    assert captions[:, :width].min() < 128 and captions[:, width + 8 : 2 * width].min() == 255
