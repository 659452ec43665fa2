"""Who may ask, and how much they may send."""

import contextlib
import re
import select
import shutil
import socket
import subprocess
import urllib.error
import urllib.request

import pytest

import turing_jax
from tests.helpers import ROOT, digits
from tests.running import client_of, encoded, raw, reviewing, serving, until
from turing_jax import TuringError, http
from turing_jax.runtime import listening as access
from turing_jax.runtime.listening import Access
from turing_jax.runtime.process import Parser

PNG = encoded(digits()[0][0])


@pytest.fixture(scope="module")
def model(tiny_run):
    return turing_jax.load(tiny_run, batch_size=1)


@pytest.fixture
def one_picture(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    return [tmp_path / "a.png"], tmp_path / "reviewed.csv"


def listening(*arguments):
    access.add_flags(parser := Parser("test", ""), 0)
    listener, allowed = access.listening(parser.parse_args(arguments), "it")
    with listener:
        return listener.getsockname()[0], allowed


def test_it_listens_on_the_loopback_address_or_needs_a_token(monkeypatch):
    monkeypatch.delenv("TURING_TOKEN", raising=False)
    assert listening()[0] == "127.0.0.1"
    # Whatever it is asked for, this test itself opens nothing beyond the loopback address.
    asked, create = [], socket.create_server
    monkeypatch.setattr(
        socket, "create_server", lambda at, **_: asked.append(at[0]) or create(("127.0.0.1", 0))
    )
    for refused in (["--host=0.0.0.0"], ["--host=::"], ["--host=0.0.0.0", "--token="]):
        with pytest.raises(TuringError, match="token"):
            listening(*refused)
    assert not asked
    assert listening("--host=0.0.0.0", "--no-token")[1].waived
    monkeypatch.setenv("TURING_TOKEN", "s3cret")
    assert listening("--host=0.0.0.0")[1].token == "s3cret"
    assert asked == ["0.0.0.0"] * 2


def test_a_taken_port_and_a_missing_extra_are_named(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(TuringError, match="in use"),
    ):
        listening(f"--port={taken.getsockname()[1]}")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(TuringError, match=r"\[serve\]"):
        listening()


def test_the_server_wants_its_token_for_all_but_probes_and_docs(model):
    with serving(model, access=Access("s3cret")) as client:
        for header in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é".encode()):
            headers = {"authorization": header}
            assert client.post("/predict", content=PNG, headers=headers).status_code == 401
        for path in ("/model", "/metrics", "/model?token=s3cret", "/health/../model"):
            assert client.get(path).status_code == 401
        assert all(client.get(path).is_success for path in ("/health", "/ready", "/docs"))
        headers = {"authorization": "Bearer s3cret", "host": "models.example"}
        assert client.post("/predict", content=PNG, headers=headers).is_success


def test_the_page_swaps_its_token_for_a_cookie(model, one_picture):
    with reviewing(model, *one_picture, Access('a;"b')) as client:
        for path in ("/", "/review.js", "/training/0", "/?token=a"):
            assert client.get(path).status_code == 401
        first = client.get("/", params={"token": 'a;"b'})
        assert first.status_code == 303 and "HttpOnly" in first.headers["set-cookie"]
        assert client.get("/review.js").is_success
        assert client.get("/review.js", headers={"host": "rebound.test"}).status_code == 403


def test_a_foreign_host_or_origin_is_refused(model, one_picture):
    named = Access(hosts=("bench.lab",))
    with reviewing(model, *one_picture, named) as page, serving(model, access=named) as server:
        for client, path in ((page, "/review.js"), (server, "/model")):
            for host in (
                "rebound.test",
                "localhost.rebound.test:80",
                "x@localhost",
                "[",
                "10.1.2.3",
            ):
                assert client.get(path, headers={"host": host}).status_code == 403, host
            for origin in ("http://rebound.test", "null", "http://127.0.0.1:1"):
                assert client.get(path, headers={"origin": origin}).status_code == 403
            for host in ("localhost:9", "[::1]:9", "Bench.lab"):
                assert client.get(
                    path, headers={"host": host, "origin": f"http://{host}"}
                ).is_success
        assert "frame-ancestors 'none'" in page.get("/").headers["content-security-policy"]


def test_a_body_past_the_limit_is_refused_before_it_is_read(model):
    with serving(model, most_bytes=1000) as client:
        fitting = PNG.ljust(1000, b"\0")
        assert client.post("/predict", content=fitting).is_success
        assert client.post("/predict", content=iter([fitting])).is_success
        form = {"content-type": "multipart/form-data; boundary=x"}
        for answer in (
            client.post("/predict", content=fitting + b"\0"),
            client.post("/predict", content=iter([fitting, b"\0"])),
            client.post("/predict", content=iter([b"--x\r\nA: " + b"a" * 999]), headers=form),
        ):
            assert answer.status_code == 413
            assert "1,000 bytes; --max-body-mb" in answer.json()["detail"]
        with raw(client, "POST /predict HTTP/1.1\r\nContent-Length: 1001") as unsent:
            assert unsent.recv(99).startswith(b"HTTP/1.1 413")
        # This client asks to close, and reads nothing until it has sent all.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="413"):
            opener.open(f"{client.base_url}/predict", bytes(30_000_000))


def test_a_body_that_trickles_gives_up_its_place(model, monkeypatch):
    monkeypatch.setattr(http, "BODY_SECONDS", 0.5)
    with serving(model, queue=1) as client:
        with raw(client, "POST /predict HTTP/1.1\r\nContent-Length: 1000") as slow:
            for _ in range(999):
                if select.select([slow], [], [], 0.02)[0]:
                    break
                slow.sendall(b"x")
            else:
                pytest.fail("each byte put off the deadline")
            assert slow.recv(99).startswith(b"HTTP/1.1 408")
        monkeypatch.undo()
        assert client.post("/predict", content=PNG).is_success


def test_half_a_head_is_not_waited_for_and_a_load_balancer_closes_first(model, monkeypatch):
    assert http.server_for(None).config.timeout_keep_alive > 60
    monkeypatch.setattr(http, "IDLE_SECONDS", 2)
    with serving(model) as client:
        first = socket.create_connection(("127.0.0.1", client.base_url.port), 60)
        with first, raw(client, "GET /health HTTP/1.1") as later:
            first.sendall(b"POST /predict HT")
            assert any(b"healthy" in later.recv(999) for _ in range(2))
            later.sendall(b"POST /predict HT")
            assert first.recv(99) == later.recv(99) == b""


@contextlib.contextmanager
def behind_nginx(folder, port, page, server):
    """With the manual's own block."""
    block = (ROOT / "docs/serving.md").read_text().partition("```nginx")[2].partition("```")[0]
    for usual, client in ((":8000/", server), (":8001/", page)):
        block = block.replace(usual, f":{client.base_url.port}/")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {} http { access_log off;"
        + "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{port}; {block} }} }}"
    )
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            until(lambda: not socket.socket().connect_ex(("127.0.0.1", port)), 20)
            with client_of(port) as client:
                yield client
        finally:
            nginx.terminate()


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_both_work_under_a_path_of_nginx_and_other_sites_stay_out(model, one_picture, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        site = f"lab.example:{(port := free.getsockname()[1])}"
    allowed = listening(f"--allow-host={site}", "--token=s3cret")[1]
    with (
        reviewing(model, *one_picture, allowed) as page,
        serving(model, access=allowed) as server,
        behind_nginx(tmp_path, port, page, server) as client,
    ):
        assert client.get("/review/?token=s3cret", follow_redirects=True).url.path == "/review/"
        (card,) = client.post("/review/api/queue", json={"author": "a"}).json()["cards"]
        client.headers["authorization"] = "Bearer s3cret"
        decision = {card["key"]: {"decision": "discard"}}
        for origin, status in ((site, 200), ("other.example", 403), ("lab.example:1", 403)):
            headers = {"origin": f"http://{origin}"}
            saved = client.post(
                "/review/api/decisions", json={"author": "a", "changes": decision}, headers=headers
            )
            judged = client.post("/model/predict", content=PNG, headers=headers)
            assert saved.status_code == judged.status_code == status
        docs = client.get("/model/docs")
        schema = client.get(docs.url.join(re.search("url: '(.+)'", docs.text)[1]))
        assert schema.url.join(schema.json()["servers"][0]["url"]).path == "/model/"
        assert client.get("/model/ready/").status_code == 404
