"""What the doctor prints: each fact as it is found, and at the end each problem with its fix."""

import contextlib
import textwrap
from collections.abc import Iterator


class Report:
    def __init__(self) -> None:
        self._problems: list[tuple[str, str]] = []
        self._notes: list[tuple[str, str]] = []

    @contextlib.contextmanager
    def section(self, title: str) -> Iterator[None]:
        """Whatever goes wrong inside, the other sections follow."""
        print(title, flush=True)
        try:
            yield
        except Exception as error:
            self.problem(
                f'"{title}" could not be examined: {type(error).__name__}: {error}',
                "Mend the other problems first. If there are none, reinstall torch and bucketred.",
            )

    def fact(self, name: str, value: object) -> None:
        print(f"  {name:<24}{value}", flush=True)

    def problem(self, what: str, fix: str) -> None:
        self._problems.append((what, fix))

    def note(self, what: str, fix: str) -> None:
        """For something that works, and could work better."""
        self._notes.append((what, fix))

    def finish(self) -> int:
        """Returns the exit code."""
        for label, findings in (("Note", self._notes), ("Problem", self._problems)):
            for what, fix in findings:
                text = textwrap.indent(f"{what.strip()}\nFix: {fix}", "  ").lstrip()
                print(f"\n{label}: {text}")
        count = len(self._problems)
        print(f"\n{count or 'No'} problem{'s' * (count != 1)} found.", flush=True)
        return min(count, 1)
