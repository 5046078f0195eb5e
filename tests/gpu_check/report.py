"""The folder of results: report.json, which is written after every change, and a log a stage."""

import collections
import dataclasses
import datetime
import json
import threading

FORMAT = 1

SIMULATED = (
    "The card was SIMULATED on the CPU. This is a rehearsal at small sizes: no GPU has run, and "
    "its timings mean nothing."
)


class UnusableReport(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Result:
    status: str  # "passed", "failed", "skipped" (it cannot run here), "not run" or "running".
    reason: str = ""
    details: dict = dataclasses.field(default_factory=dict)


class Report:
    """It adds to the report that the folder has. Any thread may call it."""

    def __init__(self, folder, machine, names):
        self._folder, self._path, self._lock = folder, folder / "report.json", threading.Lock()
        self._data = self._open(machine.is_simulated)
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        self._data["runs"].append({"started": now, "machine": dataclasses.asdict(machine)})
        for name in names:
            self._data["steps"].setdefault(name, {"status": "not run", "reason": "not chosen"})
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._write()
        except OSError as error:
            raise UnusableReport(
                f"Cannot write to {folder} ({error.strerror}). Name another folder."
            ) from None
        print(f"gpu-check: torch {machine.torch} on {', '.join(machine.cards)}", flush=True)

    def status_of(self, name):
        return self._data["steps"][name]["status"]

    def record(self, name, result, seconds=0):
        run = len(self._data["runs"]) - 1
        with self._lock:
            entry = {**dataclasses.asdict(result), "seconds": round(seconds, 1), "run": run}
            self._data["steps"][name] = entry
            self._write()

    def finish(self, name, result, seconds, output):
        self.record(name, result, seconds)
        line = f"{result.status:<8}{seconds:4.0f} s  {name}  {result.reason}".rstrip()
        note = f"{SIMULATED}\n" if self._data["simulated"] else ""
        path = self._folder / f"{name.partition('/')[0]}.log"
        with self._lock, open(path, "a", encoding="utf-8") as log:
            log.write(f"===== {line}\n{note}{output}\n")
            print(line, flush=True)

    def summarise(self, names):
        """Prints how these steps went, and returns the exit code."""
        counts = collections.Counter(map(self.status_of, names))
        totals = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"gpu-check: {totals or 'no step was left to run'}. See {self._path}")
        if self._data["simulated"]:
            print(f"gpu-check: {SIMULATED}")
        is_fine = counts.keys() <= {"passed", "skipped"} and (counts["passed"] or not names)
        return 0 if is_fine else 1

    def _open(self, is_simulated):
        note = SIMULATED if is_simulated else ""
        new = {"format": FORMAT, "simulated": is_simulated, "note": note, "runs": [], "steps": {}}
        if not self._path.is_file():
            return new
        try:
            old = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            old = None
        if not isinstance(old, dict) or old.keys() != new.keys() or old["format"] != FORMAT:
            raise UnusableReport(f"{self._path} is no report of this check. Name another folder.")
        if old["simulated"] != is_simulated:
            raise UnusableReport(
                f"{self._path} is of a {'simulated' if old['simulated'] else 'real'} card, and "
                "this run is not. The two are never mixed: name another folder."
            )
        return old

    def _write(self):
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._data, indent=1) + "\n")
        partial.replace(self._path)
