"""Save a wandb workspace for a project's runs, and print its address.

pip install wandb-workspaces && python wandb_dashboard.py ENTITY [PROJECT [DATASET]]
"""

import sys

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces import workspaces


def dashboard(
    entity: str, project: str = "quant", dataset: str = "wikitext2"
) -> workspaces.Workspace:
    size = panels.SummaryMetric("bits_per_weight")
    quality = [
        panels.ScatterPlot(
            title=key, x=size, y=panels.SummaryMetric(f"eval/{dataset}/{key}"), log_y=True
        )
        for key in ("perplexity", "kl")
    ]
    sections = {
        "Quality": [*quality, panels.WeavePanelSummaryTable(table_name="samples")],
        "Layers": [
            panels.LinePlot(title=key, x="layer/index", y=[f"layer/{key}"], log_y=True)
            for key in ("error", "damping")
        ],
        "Cost": [
            panels.LinePlot(title=key, x="block/index", y=[f"block/{key}"])
            for key in ("memory_bytes", "seconds")
        ],
    }
    made = [workspaces.Section(name=k, panels=own, is_open=True) for k, own in sections.items()]
    return workspaces.Workspace(entity=entity, project=project, name="quant", sections=made)


if __name__ == "__main__":
    print(dashboard(*sys.argv[1:]).save().url)
