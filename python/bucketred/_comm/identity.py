"""Which job this process belongs to, where its store is, and whether it replaces a lost rank.

A job's id scopes its keys in the store, and whoever joins the job must have the same.
"""

import hashlib
import json
import os
import sys
from collections.abc import Sequence

JOB_VARIABLE = "BUCKETRED_JOB_ID"
REPLACEMENT_VARIABLE = "BUCKETRED_REPLACEMENT"
STORE_VARIABLE = "BUCKETRED_STORE"
HOW_TO_SET = f"--job-id, or {JOB_VARIABLE} under another launcher"


def of_command(script: str, arguments: Sequence[str], rendezvous_id: str) -> str:
    """The script counts as it was typed: another machine may keep it in another folder."""
    words = [os.path.normpath(script), *arguments, rendezvous_id]
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:12]


def given() -> str | None:
    return os.environ.get(JOB_VARIABLE, "").strip() or None


def of_this_process() -> str:
    script, *arguments = sys.argv or [""]
    rendezvous_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")  # torchrun's default.
    return given() or of_command(script, arguments, rendezvous_id)


def is_replacement() -> bool:
    return os.environ.get(REPLACEMENT_VARIABLE, "").strip() not in ("", "0")


def split_address(address: str, name: str = STORE_VARIABLE) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{name} is {address!r}. Give the host:port of a `bucketred store`.")
    return host.strip("[]"), int(port)


def digest_of(text: str) -> int:
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:7], "little")


def scope(job_id: str) -> str:
    """The prefix of that job's keys. An id may be any text."""
    digest = hashlib.sha256(job_id.encode(errors="backslashreplace")).hexdigest()
    return f"bucketred/jobs/{digest[:16]}"


def second_job(job_id: str) -> str:
    return (
        f"Another job with the id {job_id} is running on this store, and the two would take each "
        f"other's replacements. Give each job an id of its own with {HOW_TO_SET}."
    )
