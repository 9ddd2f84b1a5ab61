import gzip
import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import h5py
import numpy as np
import pytest
from PIL import Image

from fewpatch.commands.fetch import fetch
from fewpatch.commands.load import load
from fewpatch.errors import FewpatchError, InputError
from fewpatch.patches import downloads as fetching
from fewpatch.patches.downloads import CRC_ARCHIVE, CRC_CLASSES, PCAM_PREFIX


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """A loopback server in Zenodo's place, with generated files under the real names."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            if (body := host.files.get(self.path[1:])) is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) + host.missing_bytes))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        pcam = {ending: pcam_file(ending) for ending in fetching.PCAM_MD5}
        host.files = {CRC_ARCHIVE: crc_archive(), **{PCAM_PREFIX + ending: body for ending, body in pcam.items()}}
        host.asked, host.missing_bytes = [], 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fetching, "ZENODO", f"http://127.0.0.1:{host.server_port}")
        monkeypatch.setattr(fetching, "CRC_MD5", hashlib.md5(host.files[CRC_ARCHIVE]).hexdigest())
        monkeypatch.setattr(fetching, "PCAM_MD5", {end: hashlib.md5(body).hexdigest() for end, body in pcam.items()})
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


def crc_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for index, label in enumerate(CRC_CLASSES):
            Image.new("RGB", (16, 16), (index, 0, 9)).save(tile := io.BytesIO(), "TIFF")
            archive.writestr(f"Kather/{label}/1A_CRC-Prim-HE-0{index % 2}_009.tif_Row_1_Col_1.tif", tile.getvalue())
        archive.writestr("../escaped.txt", "x")
        archive.writestr("__MACOSX/01_TUMOR/._1A_CRC-Prim-HE-01.tif", "x")
    return buffer.getvalue()


def pcam_file(ending):
    if ending.endswith(".csv"):
        return b",wsi\n0,first\n1,second\n"
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        if "_x" in ending:
            file["x"] = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), dtype=np.uint8)
        else:
            file["y"] = np.uint8([1, 0]).reshape(2, 1, 1, 1)
    return gzip.compress(buffer.getvalue())


def visible(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def test_crc_is_ready_to_use_and_fetched_once(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = fetch("crc")
    patches = load(result.data[0])
    assert (patches.classes, patches.mpp, set(patches.table["slide"])) == (CRC_CLASSES, 0.495, {"00", "01"})
    assert load(result.folder).classes == CRC_CLASSES
    assert visible(tmp_path / "crc") == [*CRC_CLASSES, "crc.csv"]
    assert not [*tmp_path.rglob("escaped.txt"), *tmp_path.rglob("*.zip")]
    assert "crc.csv" in fetch("crc").summary()
    assert len(server.asked) == 1


def test_pcam_resumes_where_it_stopped(tmp_path, server):
    last = server.files.pop(name := PCAM_PREFIX + "train_x.h5.gz")
    with pytest.raises(FewpatchError, match="HTTP 404"):
        fetch("pcam", tmp_path)
    server.files[name], server.asked = last, []
    result = fetch("pcam", tmp_path)
    assert server.asked == [f"/{name}"]
    for split in result.data:
        assert load(split).table[["label", "slide"]].to_numpy().tolist() == [["tumor", "first"], ["normal", "second"]]
    with pytest.raises(InputError, match="several PCam splits"):
        load(tmp_path)


def test_a_wrong_or_broken_download_leaves_nothing(tmp_path, server):
    server.files[CRC_ARCHIVE] += b"x"
    for missing, message in (0, "checksum"), (9, "download failed"):
        server.missing_bytes = missing
        with pytest.raises(FewpatchError, match=message):
            fetch("crc", tmp_path)
        assert visible(tmp_path) == visible(tmp_path / ".fewpatch-download") == []


def test_a_file_downloaded_by_hand_is_used(tmp_path, server):
    (tmp_path / ".fewpatch-download").mkdir()
    (tmp_path / ".fewpatch-download" / CRC_ARCHIVE.split("/")[-1]).write_bytes(server.files[CRC_ARCHIVE])
    assert fetch("crc", tmp_path).data[0].exists()
    assert server.asked == []


@pytest.mark.parametrize(
    ("name", "limit"), [("crc", "MAX_CRC_BYTES"), ("crc", "MAX_FILE_BYTES"), ("pcam", "MAX_FILE_BYTES")]
)
def test_limits(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(fetching, limit, 1000)
    with pytest.raises(FewpatchError, match="over 1,000 bytes"):
        fetch(name, tmp_path)
    assert not [*tmp_path.rglob("*.tif"), *tmp_path.rglob("*.h5")]


def test_bad_requests_are_refused_before_any_download(tmp_path, server):
    (tmp_path / "train").mkdir()
    for name, message in ("kimia", "crc or pcam"), ("pcam", "was not written by"):
        with pytest.raises(InputError, match=message):
            fetch(name, tmp_path)
    assert server.asked == []
