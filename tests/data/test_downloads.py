import functools
import hashlib
import http.server
import io
import tarfile
import threading

import pytest

from turing_jax import TuringError
from turing_jax.data.datasets.public import Published, fetch


@pytest.fixture
def server(tmp_path):
    """Serves set.tar.gz on loopback; yields its description."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        member = tarfile.TarInfo("set/a.bin")
        member.size = 5
        tar.addfile(member, io.BytesIO(b"hello"))
    (tmp_path / "set.tar.gz").write_bytes(content.getvalue())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{httpd.server_port}/set.tar.gz"
        yield Published(url, f"md5:{hashlib.md5(content.getvalue()).hexdigest()}", unpacks_to="set")
        httpd.shutdown()


def test_a_download_is_checked_and_unpacked_once(server, data, tmp_path, capsys):
    assert (fetch(server) / "a.bin").read_bytes() == b"hello"
    assert "100%" in capsys.readouterr().err
    (tmp_path / "set.tar.gz").unlink()
    assert fetch(server) == data / "set"


def test_a_broken_download_is_not_kept(server, data, tmp_path):
    (tmp_path / "set.tar.gz").write_bytes(b"half")
    with pytest.raises(TuringError, match="wrong checksum"):
        fetch(server)
    (tmp_path / "set.tar.gz").unlink()
    with pytest.raises(
        TuringError, match=f"download {server.url} yourself and put it at {data}/set"
    ):
        fetch(server)
    assert not list(data.glob("*set.tar.gz"))
    (data / "set.tar.gz").write_bytes(b"half")
    with pytest.raises(TuringError, match="set.tar.gz is damaged"):
        fetch(server)
    assert not (data / "set").exists()


def test_we_name_ourselves_and_a_refusal_gives_its_status(server, data, monkeypatch):
    agents = []

    def refuse(handler):
        agents.append(handler.headers["User-Agent"])
        handler.send_error(403)

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", refuse)
    with pytest.raises(TuringError, match="HTTP 403 Forbidden"):
        fetch(server)
    assert agents[0].startswith("turing_jax/")
