"""What the launcher makes of the exception that has ended a worker."""

import pytest
import torch

import bucketred
from bucketred._cli.launch import crashes
from bucketred._cli.launch.crashes import Crash

ECC = "CUDA error: uncorrectable ECC error encountered\nCompile with device-side assertions."


def raised(error, cause=None, during=None):
    try:
        try:
            raise during or KeyError
        except BaseException:
            if during:
                raise error  # noqa: B904
            raise error from cause
    except BaseException as caught:
        return Crash.of(caught)


@pytest.mark.parametrize(
    ("error", "is_excused", "follows_loss"),
    [
        (bucketred.PeerLost("Rank 1 has died."), True, True),
        (torch.AcceleratorError(ECC), True, False),
        (RuntimeError(ECC), True, False),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), True, False),
        (torch.distributed.DistBackendError("NCCL error: remote process exited"), True, True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), True, False),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False, False),
        (torch.AcceleratorError("CUDA error: invalid device ordinal"), False, False),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), False, False),
        (RuntimeError("[gloo/tcp/pair.cc:547] Connection closed by peer"), False, True),
        (RuntimeError("Expected all tensors on one device, but found cuda:0"), False, False),
        (FileNotFoundError("logs/CUDA error.txt"), False, False),
        (bucketred.MismatchError("The ranks disagree."), False, False),
    ],
)
def test_only_a_loss_or_the_devices_fault_excuses_a_worker(error, is_excused, follows_loss):
    crash = raised(error)
    assert (crash.is_excused, crash.follows_loss) == (is_excused, follows_loss)


def test_a_cause_excuses_but_a_failure_in_a_handler_does_not():
    assert raised(ValueError("step 3"), cause=bucketred.PeerLost()).is_excused
    assert raised(RuntimeError(ECC), during=RuntimeError(ECC)).is_excused
    assert not raised(OSError("the disk is full"), during=bucketred.PeerLost()).is_excused
    in_cleanup = raised(bucketred.PeerLost(), during=OSError("the disk is full"))
    assert not (in_cleanup.is_excused or in_cleanup.follows_loss)


def test_exceptions_are_the_same_by_type_line_and_words_without_digits():
    same = raised(OSError("no folder for ckpt/10.pt")).fingerprint
    assert raised(OSError("no folder for ckpt/20.pt")).fingerprint == same
    assert raised(OSError("no room for ckpt/10.pt")).fingerprint != same
    assert raised(ValueError("no folder for ckpt/10.pt")).fingerprint != same
    try:
        raise OSError("no folder for ckpt/10.pt")
    except OSError as elsewhere:
        assert Crash.of(elsewhere).fingerprint != same


def test_an_exception_that_is_its_own_cause_or_has_no_text_is_recorded():
    class Mute(Exception):
        def __str__(self):
            raise TypeError

    error = Mute()
    assert raised(error, cause=error).headline == "Mute"


@pytest.mark.parametrize(
    ("code", "headline"),
    [(0, None), (-9, None), (137, None), (1, "exit code 1"), (255, "exit code 255")],
)
def test_an_exit_code_is_the_scripts_own_error_unless_it_tells_of_a_signal(
    code, headline, tmp_path
):
    crash = crashes.take(tmp_path, 0, code)
    assert (crash and crash.headline) == headline and not (crash and crash.is_excused)
