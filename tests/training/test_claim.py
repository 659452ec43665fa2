"""`benchmarks.claim`: its budget, going on after a stop, and that its checks can fail."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from safetensors.numpy import save_file

from benchmarks import accelerator, agreement, claim
from tests.helpers import vit_weights
from turing_jax import TuringError
from turing_jax.runtime.storage import write_json

FIXED, EPOCH = 20, {"turing": 12, "dnn": 9, "sngp": 15}


@pytest.mark.parametrize("stop_at", [None, 2, 5])
def test_it_fills_its_budget_also_when_it_is_stopped(stop_at, tmp_path, monkeypatch, capsys):
    clock, calls = SimpleNamespace(now=0.0), []

    def trained(folder, settings):
        calls.append(folder.name)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        clock.now += (seconds := FIXED + settings["train.epochs"] * EPOCH[settings["method"]])
        scores = dict.fromkeys(("turing", "energy", "msp", "sngp"), {"auroc": 0.75})
        write_json(folder / "metrics.json", {"accuracy": 0.5, "ood": {"svhn": scores}})
        return {"all": seconds, "epoch": EPOCH[settings["method"]]}

    monkeypatch.setattr(claim, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(claim, "checked", lambda *_: {"hardware": "2 x cpu", "lines": []})
    monkeypatch.setattr(accelerator, "speed", lambda _: [])
    monkeypatch.setattr(claim, "trained", trained)
    monkeypatch.setattr("sys.argv", ["claim", "--minutes=15", f"--workdir={tmp_path}"])
    if stop_at:
        with pytest.raises(KeyboardInterrupt):
            claim.main()
        clock.now += 5000
    claim.main()
    assert clock.now % 5000 == 3 * 20 + 36 + 3 * 20 + 21 * 36 == 912
    assert len(calls) == 6 + bool(stop_at) and calls[-1] == "sngp-21"
    assert (
        "| turing | turing | 0.500 (paper 0.949) | 0.750 (paper 0.946) |" in capsys.readouterr().out
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_device_that_swaps_red_and_blue_fails_both_checks(tmp_path, monkeypatch):
    save_file(vit_weights(384), weights := tmp_path / "model.safetensors")

    def faulty(work, *arguments):
        with monkeypatch.context() as patch:
            crops = agreement._crops
            patch.setattr(agreement, "_crops", lambda *given: crops(*given)[..., ::-1].copy())
            return work(*arguments)

    fit, small = agreement.turing_jax.fit, {"data.image_size": 56}
    monkeypatch.setattr(
        "turing_jax.fit", lambda x, y, settings, **more: fit(x, y, settings | small, **more)
    )
    with ThreadPoolExecutor(1) as cpu:
        device = SimpleNamespace(submit=lambda *job: cpu.submit(faulty, *job))
        for judge, word in ((cpu, "ok"), (device, "FAILED")):
            checks = accelerator.verdict_checks(judge, cpu, str(weights), tmp_path)
            assert [accelerator.outcome(each).split()[0] for each in checks] == [word] * 2


def test_a_failed_check_ends_the_command(monkeypatch, tmp_path):
    monkeypatch.setattr(accelerator, "process", lambda **_: ThreadPoolExecutor(1))
    monkeypatch.setattr(agreement, "start", lambda _: "a GPU")
    check = "the verdicts", {"x": 1.2}, {"x": 1.0}, accelerator.VERDICT_LIMIT
    monkeypatch.setattr(accelerator, "verdict_checks", lambda *_: [check])
    with pytest.raises(TuringError, match="a GPU does not judge as the CPU does"):
        claim.checked("", tmp_path)
