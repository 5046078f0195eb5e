"""The examples, started as a user starts them."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def run(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # torchrun then ends its workers.
            raise
    return process.returncode, output


def test_the_demo_learns_and_says_what_was_absorbed():
    pytest.importorskip("sklearn")
    status, output = run(*TORCHRUN, "examples/digits.py", "--steps", "120")
    assert status == 0, output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 60  # Chance is 10.
    assert "Weights are bit-identical on all 2 ranks." in output
    assert re.search(r"[1-9][\d,]* had arrived before", output)
    assert re.search(r"[1-9][\d,]* were missing on a rank", output)


def test_the_chaos_demo_loses_a_rank_takes_it_back_and_learns():
    pytest.importorskip("sklearn")
    launch = ["-m", "bucketred", "run", *TORCHRUN[2:]]
    status, output = run(*launch, "examples/digits_chaos.py", "--steps", "120")
    assert status == 0, output
    assert re.search(r"(?s)Lost \[0\], joined \[\].*Lost \[\], joined \[0\]", output), output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 60
    assert "Weights are bit-identical on all 2 ranks." in output


def test_stock_ddp_cannot_train_the_demo():
    pytest.importorskip("sklearn")
    status, output = run(*TORCHRUN, "examples/digits.py", "--stock")
    assert status != 0
    assert "Expected to mark a variable ready only once" in output


def test_the_preference_example_lowers_its_held_out_loss():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    status, output = run(*TORCHRUN, "examples/preference.py", "--steps", "4")
    assert status == 0, output
    before, after = map(float, re.findall(r"Held-out (?:before|after): +loss ([\d.]+)", output))
    assert after < before
    assert "Weights are bit-identical on all 2 ranks." in output


def test_the_demo_fails_below_the_accuracy_that_it_is_asked_for():
    pytest.importorskip("sklearn")
    status, output = run(*TORCHRUN, "examples/digits.py", "--steps=1", "--min-accuracy=60")
    assert status != 0
    assert "The held-out accuracy is below 60%." in output
