"""Save a wandb workspace for a project's runs, and print its address.

pip install wandb-workspaces && python wandb_dashboard.py ENTITY [PROJECT [DATASET]]
"""

import sys

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces import workspaces


def dashboard(
    entity: str, project: str = "quant", dataset: str = "wikitext2"
) -> workspaces.Workspace:
    panels_by_section = {
        "Quality": [
            against_size(dataset, "perplexity"),
            against_size(dataset, "kl"),
            panels.WeavePanelSummaryTable(table_name="samples"),
        ],
        "Layers": [along("layer", "error", log_y=True), along("layer", "damping", log_y=True)],
        "Cost": [along("block", "memory_bytes"), along("block", "seconds")],
    }
    sections = [
        workspaces.Section(name=name, panels=own, is_open=True)
        for name, own in panels_by_section.items()
    ]
    return workspaces.Workspace(entity=entity, project=project, name="quant", sections=sections)


def against_size(dataset: str, key: str) -> panels.ScatterPlot:
    size = panels.SummaryMetric("bits_per_weight")
    score = panels.SummaryMetric(f"eval/{dataset}/{key}")
    return panels.ScatterPlot(title=key, x=size, y=score, log_y=True)


def along(section: str, key: str, log_y: bool | None = None) -> panels.LinePlot:
    return panels.LinePlot(title=key, x=f"{section}/index", y=[f"{section}/{key}"], log_y=log_y)


if __name__ == "__main__":
    print(dashboard(*sys.argv[1:]).save().url)
