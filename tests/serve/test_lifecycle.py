"""The server as it starts, fills up, switches, fails and stops."""

import contextlib
import gc
import shutil
import signal
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import turing_jax
from tests.helpers import ROOT, TURING, blobs, command, digits, error_line, noise
from tests.running import commanded, encoded, raw, serving, until
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.readers import Pictures
from turing_jax.heads import forward

PNG = encoded(digits()[0][0])
POST = f"POST /predict HTTP/1.1\r\nContent-Length: {len(PNG)}"
OTHER = ROOT / "tests/fixtures/run_v3/model"


@pytest.fixture(scope="module")
def model(tiny_run):
    return turing_jax.load(tiny_run)


@contextlib.contextmanager
def held_up(client, then=lambda: None):
    """The model waits in its first batch until the block ends. Yields each batch's size."""
    served, sizes, go = client.service.served, [], threading.Event()
    computed = served.computed

    def waiting(inputs):
        sizes.append(len(inputs))
        go.wait()
        then()
        return computed(inputs)

    served.computed = waiting
    try:
        yield sizes
    finally:
        go.set()


def queued(client):
    return len(client.service.batcher._jobs)


def post(client):
    return client.post("/predict", content=PNG)


def test_it_is_not_ready_until_every_size_of_batch_is_compiled(tiny_run, monkeypatch):
    go = threading.Event()
    with serving(lambda: go.wait() and turing_jax.load(tiny_run), ready=False) as client:
        statuses = [client.get(path).status_code for path in ("/health", "/ready", "/model")]
        statuses.append(post(client).status_code)
        go.set()
        assert statuses == [200, 503, 503, 503]
        until(lambda: client.get("/ready").is_success)
        monkeypatch.setattr(forward, "with_arrays", lambda *_: pytest.fail("it traces again"))
        for count in (1, 2, 3, 9, 33):
            form = [("files", encoded(each)) for each in noise(count)]
            assert client.post("/predict?explain&top=3", files=form).is_success


def test_requests_that_wait_share_a_batch_and_a_full_queue_refuses(model):
    with serving(model, queue=6) as client, ThreadPoolExecutor(6) as pool:
        with held_up(client) as sizes:
            answers = [pool.submit(post, client)]
            until(lambda: sizes)
            answers += [pool.submit(post, client) for _ in range(5)]
            until(lambda: queued(client) == 5)
            full = post(client)
            assert client.get("/health").is_success
        assert all(each.result().is_success for each in answers) and post(client).is_success
    assert sizes == [1, 5, 1]
    assert (full.status_code, full.headers["retry-after"]) == (503, "1")
    assert "--queue=6" in full.json()["detail"]


def test_clients_that_hang_up_cost_no_work(model):
    with serving(model) as client, ThreadPoolExecutor(1) as pool:
        with held_up(client) as sizes:
            first = pool.submit(post, client)
            until(lambda: sizes)
            connections = [raw(client, POST, PNG) for _ in range(50)]
            until(lambda: queued(client) == 50)
            for connection in (*connections, raw(client, POST, PNG[:30])):
                connection.close()
            until(lambda: all(job.gone.is_set() for job in client.service.batcher._jobs))
        assert first.result().is_success and all(post(client).is_success for _ in range(10))
        until(lambda: 'status="499"} 51' in client.get("/metrics").text)
        assert client.service.under_way == 0
    assert sum(sizes) == 11


def test_large_pictures_hold_up_no_small_one_and_stop_when_their_clients_go(model, monkeypatch):
    large, begun, go = encoded(Image.new("1", (7000, 7000))), [], threading.Event()
    part = b'--x\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n'
    body, decode = 16 * (part + large + b"\r\n") + b"--x--", Pictures.decode
    head = f"POST /predict HTTP/1.1\r\nContent-Length: {len(body)}\r\n"

    def slowly(reader, item):
        if item.content == large:
            begun.append(item)
            go.wait()
        return decode(reader, FileBytes(PNG))

    with serving(model) as client:
        answer, hung_up = client.service.answer, []
        client.service.answer = lambda *given: hung_up.append(given[-1]) or answer(*given)
        monkeypatch.setattr(Pictures, "decode", slowly)
        monkeypatch.setattr("turing_jax.serve.answers.AT_FULL_SIZE", threading.Semaphore(2))
        form = head + "Content-Type: multipart/form-data; boundary=x"
        try:
            with raw(client, form, body), raw(client, form, body), raw(client, form, body):
                until(lambda: len(begun) == 2 and len(hung_up) == 3)
                assert post(client).is_success
            until(lambda: all(each.is_set() for each in hung_up[:3]))
        finally:
            go.set()
        until(lambda: client.service.under_way == 0)
    assert len(begun) == 2


def test_a_model_that_can_prove_no_error_rate_is_not_switched_to(capsys):
    (x, labels), rng = blobs(600, 0), np.random.default_rng(0)
    models = [turing_jax.fit_features(x, each) for each in (rng.permutation(labels), labels)]
    good = models[1].id
    with serving(models.pop, rates=(None, 0.05, None, None)) as client:
        client.service.switch().result()
        assert client.get("/model").json()["model"] == good
    assert "not switched: " in capsys.readouterr().err


def test_when_the_model_dies_no_request_hangs_and_it_is_unhealthy(model):
    with serving(model) as client, ThreadPoolExecutor(4) as pool:
        with held_up(client, then=lambda: 1 / 0) as sizes:
            answers = [pool.submit(post, client)]
            until(lambda: sizes)
            answers += [pool.submit(post, client) for _ in range(3)]
            until(lambda: queued(client) == 3)
        answers = [each.result() for each in answers]
        answers += [post(client), client.get("/health"), client.get("/ready")]
    assert {each.status_code for each in answers} == {503}
    assert all("the model has failed" in each.json()["detail"] for each in answers)


@pytest.fixture
def no_collector():
    """In an idle server, the collector of cycles may never come."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_a_switch_drops_no_request_and_frees_the_old_model(tiny_run, tmp_path, capsys):
    folders, done = [tiny_run, tmp_path, tiny_run, OTHER], threading.Event()

    def ask(_):
        answers = []
        while not done.is_set() and len(answers) < 20_000:
            answers.append(post(client).raise_for_status().json())
        return [*answers, post(client).json()]

    with serving(lambda: turing_jax.load(folders.pop(0), batch_size=1)) as client:
        old = weakref.ref(client.service.served.model.scorer)
        with ThreadPoolExecutor(2) as pool:
            asking = pool.map(ask, range(2))
            for _ in range(3):
                client.service.switch().result()
            done.set()
            answers = [answer for each in asking for answer in each]
        assert 'switches_total{outcome="failed"} 1' in client.get("/metrics").text
        until(lambda: old() is None, 30)
    models = [turing_jax.load(each) for each in (tiny_run, OTHER)]
    expected = {each.id: each.predict([PNG]).uncertainty[0] for each in models}
    assert [answers[0]["model"], answers[-1]["model"]] == list(expected)
    for answer in answers:
        assert answer["results"][0]["uncertainty"] == pytest.approx(
            expected[answer["model"]], abs=1e-4
        )
    assert "not switched: " in (said := capsys.readouterr().err) and "is still" in said


@pytest.mark.slow
def test_signals_switch_and_stop_the_command(tiny_run, tmp_path):
    (link := tmp_path / "current").symlink_to(tiny_run)
    with commanded("serve", f"--model={link}") as client:
        until(lambda: client.get("/ready").is_success)
        link.unlink()
        link.symlink_to(OTHER)
        client.process.send_signal(signal.SIGHUP)
        until(lambda: post(client).json()["model"] == turing_jax.load(OTHER).id)
        with raw(client, POST, PNG[:30]) as accepted:
            until(lambda: "turing_queue 1" in client.get("/metrics").text)
            client.process.terminate()
            address = "127.0.0.1", client.base_url.port
            until(lambda: socket.socket().connect_ex(address))
            accepted.sendall(PNG[30:])
            assert accepted.recv(99).startswith(b"HTTP/1.1 200")
        assert client.process.wait(60) == 0
    socket.create_server(address).close()


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why_and_ends(tiny_run, tmp_path):
    damaged = shutil.copytree(tiny_run / "model", tmp_path / "model")
    (damaged / "weights.safetensors").write_text("")
    for flags, words in [
        ([f"--model={damaged}"], "is damaged"),
        ([f"--model={tiny_run}", "--false-alarm-rate=0.00001"], "calibration images"),
    ]:
        assert words in error_line(command(TURING, "serve", "--port=0", *flags))
