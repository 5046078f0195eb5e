"""Runs the stages one after another, each within its time, whatever its steps do."""

import concurrent.futures
import importlib.util
import itertools
import time
import traceback

from gpu_check.report import Result
from gpu_check.steps import Attempt


class Schedule:
    def __init__(self, context, report, jobs, stage_seconds):
        self._context, self._report = context, report
        self._jobs, self._stage_seconds = jobs, stage_seconds
        self._futures = {}

    def run(self, plan, names):
        """`plan` maps "stage/step" to a step. A step that is `always` run goes ahead of `names`,
        in the time of their first stage."""
        first = [name for name, step in plan.items() if step.always and names]
        chosen = [name for name in names if name not in first]
        for name in first + chosen:
            self._report.record(name, Result("not run", "the check ended before it"))
        groups = [list(each) for _, each in itertools.groupby(chosen, lambda n: n.split("/")[0])]
        for group in groups or [[]]:
            self._run_stage({name: plan[name] for name in first + group})
            first = []

    def _run_stage(self, steps):
        deadline = time.monotonic() + self._stage_seconds
        jobs = 1 if any(step.is_timed for step in steps.values()) else self._jobs
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            for name, step in steps.items():
                # What was not chosen is taken to work.
                needed = {each: self._futures[each] for each in step.needs if each in self._futures}
                self._futures[name] = pool.submit(self._run_step, name, step, needed, deadline)
        for name in steps:
            self._futures[name].result()

    def _run_step(self, name, step, needed, stage_deadline):
        lacking = [each for each, future in needed.items() if future.result().status != "passed"]
        began = time.monotonic()
        attempt = Attempt(self._context, name, min(stage_deadline, began + step.seconds))
        if missing := [each for each in step.packages if not importlib.util.find_spec(each)]:
            result = Result("skipped", f"it needs the package {' and '.join(missing)}")
        elif self._context.stop.is_set():
            result = Result("not run", "the check was interrupted")
        elif began >= stage_deadline:
            result = Result("not run", "its stage ran out of time")
        elif lacking:
            result = Result("not run", f"it needs {lacking[0]}, which has not passed")
        else:
            self._report.record(name, Result("running"))
            result = self._try(step, attempt)
        self._report.finish(name, result, time.monotonic() - began, attempt.output())
        return result

    @staticmethod
    def _try(step, attempt):
        try:
            return step.run(attempt)
        except Exception as error:
            details = {"traceback": traceback.format_exc()}
            return Result("failed", f"the check itself raised {error!r}", details)
