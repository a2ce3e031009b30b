"""The list of the doctor's steps, each logged as it ends."""

import time
from dataclasses import asdict
from typing import Any

from ctrforge.engines.diagnosis import Finding
from ctrforge.log import log
from trainer.doctor.children import Outcome

REPORT_IT = "If the log shows no cause that you can remove, report this with the output of `doctor --json`."
_REMEDY_FOR_A_HANG = (
    "On a slow machine, raise --time_limit. If several GPUs hang, try --gpus '[[0]]', "
    "and run with NCCL_DEBUG=INFO and NCCL_P2P_DISABLE=1."
)


class Steps:
    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self._last_ended = time.perf_counter()

    @property
    def ok(self) -> bool:
        return all(record["status"] != "failed" for record in self.records)

    def add(self, finding: Finding, outcome: Outcome | None = None) -> bool:
        """Records a step, which took the time since the previous one. Returns whether it did not fail.

        `outcome` is that of the process whose work the step judged. A failed step keeps its log's end.
        """
        now, has_failed = time.perf_counter(), finding.status == "failed"
        record = {**asdict(finding), "seconds": round(now - self._last_ended, 1)}
        if has_failed:
            record["remedy"] = finding.remedy or REPORT_IT
        if has_failed and outcome:
            record["log"] = outcome.log_end
            if outcome.code is None:
                record["remedy"] = _REMEDY_FOR_A_HANG
        self.records.append(record)
        self._last_ended = now
        log.info(f"{finding.name}: {finding.status} ({record['seconds']} s)")
        return not has_failed

    def skip(self, names: list[str], reason: str) -> None:
        for name in names:
            self.add(Finding(name, "skipped", reason))
