import http.client

import httpx
import made_slides
import pytest
from viewing import opened

from fewpatch.viewer.guard import MAX_REQUEST_BYTES
from fewpatch.viewer.routes import make_app
from fewpatch.viewer.server import listen

ADD = {"id": "1", "tab": "1", "kind": "add", "name": "new"}
STROKE = {"slide": 0, "path": [[90, 90]], "widthUm": 10, "target": 0}


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    with opened(made_slides.annotated_slide(tmp_path_factory.mktemp("guard") / "one.tif")) as served:
        yield served


def test_only_loopback_is_bound():
    with listen(None) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize("query", [{}, {"token": ""}, {"token": "é"}])
def test_every_route_needs_the_token(viewer, query):
    routes = [route for route in make_app(viewer.session).routes if route.path != "/static"]
    assert len(routes) > 10
    with httpx.Client(base_url=viewer.origin, params=query, trust_env=False) as stranger:
        for route in routes:
            path = route.path.format_map(dict.fromkeys(route.param_convertors, 0))
            assert stranger.request(min(route.methods), path).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [{"Host": "other.test"}, {"Host": "localhost.other.test"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}],
)
def test_another_host_or_origin_is_refused_even_with_the_token(viewer, headers):
    assert viewer.http.post("/api/changes", json=ADD, headers=headers).status_code == 403
    assert viewer.session.history.now.classes.names == ("a", "b")


def test_the_page_has_a_strict_policy_and_sets_no_cookie(viewer):
    reply = viewer.http.get("/", headers={"Host": "localhost:9000", "Origin": "http://localhost:9000"})
    policy = reply.raise_for_status().headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "set-cookie" not in reply.headers


@pytest.mark.parametrize(
    "path",
    [
        *("/docs", "/redoc", "/openapi.json", "/static/%2e%2e/store.py", "/api/slides/one.tif/thumbnail"),
        *(
            "/api/slides/1/thumbnail",
            "/api/slides/-1/overlay",
            "/api/slides/0/tiles/99/0/0",
            "/api/patches/9999/picture",
        ),
        *("/api/slides/0/tiles/0/9/0", "/api/slides/0/tiles/0/-1/0"),
    ],
)
def test_nothing_else_is_served(viewer, path):
    assert viewer.http.get(path).status_code in (404, 422)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *(("label", {"target": 0, "rows": rows}) for rows in ([], [-1], [10**30], [0] * 100_001)),
        *((kind, {"target": target, "rows": [0]}) for kind, target in [("label", 2), ("label", None), ("skip", 0)]),
        *(("add", {"name": name}) for name in (" ", ":", " A ", "x" * 101, "Ignore*", "a\0b", "a: predicted")),
        *(("paint", STROKE | wrong) for wrong in ({"slide": 1}, {"path": []}, {"path": [[1e30, 0]]}, {"widthUm": 0})),
        ("rename", {"name": "c", "target": 5}),
        ("rename", {"name": "B", "target": 0}),
        ("merge", {"target": 0, "into": 0}),
        ("merge", {"target": 0}),
        ("other", {}),
    ],
)
def test_a_bad_change_gets_a_reason_and_changes_nothing(viewer, kind, fields):
    reply = viewer.send(kind, **fields)
    assert 400 <= reply.status_code < 500 and reply.json()["detail"].endswith(".")
    assert viewer.session.history.now.version == 0


@pytest.mark.parametrize(("path", "token", "words"), [("/", "old", "out of date"), ("/labels", None, "no such page")])
def test_an_old_address_gives_a_plain_page(viewer, path, token, words):
    reply = viewer.http.get(path, params={"token": token} if token else None)
    assert reply.headers["content-type"].startswith("text/html") and words in reply.text


@pytest.mark.parametrize(
    ("header", "status"), [(("Content-Length", MAX_REQUEST_BYTES + 1), 413), (("Transfer-Encoding", "chunked"), 411)]
)
def test_a_large_body_is_refused_before_it_is_sent(viewer, header, status):
    connection = http.client.HTTPConnection(viewer.origin.removeprefix("http://"), timeout=10)
    connection.putrequest("POST", f"/api/changes?{viewer.http.params}")
    connection.putheader(*header)
    connection.endheaders()
    assert connection.getresponse().status == status
    connection.close()


def test_fastapi_sends_no_telemetry_even_when_the_environment_asks(viewer, monkeypatch):
    monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
    settings = getattr(make_app(viewer.session), "_telemetry", {})  # older versions have none
    assert not any(settings.get(name) for name in ("tracing", "metrics", "logs", "auto_configure"))
