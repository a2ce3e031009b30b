"""Records the results of the doctor's steps."""

import time
from dataclasses import asdict
from typing import Any

from ctrforge.engines.diagnosis import Finding
from ctrforge.log import log
from trainer.doctor.children import ChildResult

REPORT_IT = "If the log shows no cause that you can remove, report this with the output of `doctor --json`."
_REMEDY_FOR_A_HANG = (
    "On a slow machine, raise --time_limit. If several GPUs hang, try --gpus '[[0]]', "
    "and run with NCCL_DEBUG=INFO and NCCL_P2P_DISABLE=1."
)


class StepLog:
    """The results of the doctor's steps so far. Each is also logged when it is added."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self._last_ended = time.perf_counter()

    @property
    def ok(self) -> bool:
        """Whether no step has failed."""
        return all(record["status"] != "failed" for record in self.records)

    def add(self, finding: Finding, outcome: ChildResult | None = None) -> bool:
        """Records a step's finding and duration, and returns whether the step passed or only warned.

        `outcome` is the child process whose work the step checked. A failed step keeps the end of its log.
        """
        now = time.perf_counter()
        has_failed = finding.status == "failed"
        record = {**asdict(finding), "seconds": round(now - self._last_ended, 1)}
        if has_failed:
            record["remedy"] = finding.remedy or REPORT_IT
        if has_failed and outcome:
            record["log"] = outcome.log_tail
            if outcome.code is None:
                record["remedy"] = _REMEDY_FOR_A_HANG
        self.records.append(record)
        self._last_ended = now
        log.info(f"{finding.name}: {finding.status} ({record['seconds']} s)")
        return not has_failed

    def skip(self, names: list[str], reason: str) -> None:
        """Records the named steps as skipped."""
        for name in names:
            self.add(Finding(name, "skipped", reason))
