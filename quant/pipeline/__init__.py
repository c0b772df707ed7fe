"""A run, from preflight to results. Start reading at run.py."""

from quant.pipeline.phase import Disk, Phase, Revision
from quant.pipeline.plan import Plan, Workload
from quant.pipeline.state import Run

__all__ = ["Disk", "Phase", "Plan", "Revision", "Run", "Workload"]
