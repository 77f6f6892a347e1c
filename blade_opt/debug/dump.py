"""Writing the report into a dump folder, beside the ONNX files that backends left there."""

import json
from pathlib import Path

from blade_opt.debug.report import Report
from blade_opt.plan import Plan


def write_dump(plan: Plan, folder: Path) -> None:
    report = Report(plan)
    (folder / "report.txt").write_text(f"{report}\n", encoding="utf-8")
    (folder / "report.json").write_text(json.dumps(report.to_dict(), indent=1), encoding="utf-8")
