"""A report as one HTML page that needs no other file, and as CSV."""

import base64
import csv
import io
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment
from matplotlib.figure import Figure

from quant_eval import plots, runs

MOST_MAPS = 24
LEGEND = (
    "± is half of a 95% interval: over seeds where there are several, and else over the text. The "
    "paired ratio is of perplexities on the same windows, with its 95% interval over the text. "
    "A ratio is called noise if that interval holds 1, or if the seeds' spread explains it. "
    "* marks the Pareto front."
)
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Quantization runs</title>
<style>
  body { font: 15px/1.45 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto;
    padding: 0 1rem; color: #1b1b1b; background: white }
  table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
  th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #ddd }
  td + td { white-space: nowrap }
  img { width: 100% }
  .wide { overflow-x: auto }
  .samples { display: grid; grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr));
    gap: .7rem }
  .samples > div { border: 1px solid #ddd; border-radius: 6px; padding: .6rem }
  .text { white-space: pre-wrap; overflow-wrap: anywhere; margin: .4rem 0; unicode-bidi: isolate }
  small { color: #555 }
</style>
<h1>Quantization runs</h1>
<p>{{ count }} runs of {{ models | join(", ") }}, in {{ settings | length }} settings.</p>
{% for note in notes %}<p><small>{{ note }}</small></p>{% endfor %}
{% for name, table, image in sections %}
<h2>{{ name or "Not scored" }}</h2>
<div class="wide"><table>
<tr>{% for cell in table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
<p><small>{{ legend }}</small></p>
{% if image %}<img alt="Each setting's perplexity and KL" src="{{ image }}">{% endif %}
{% endfor %}
<h2>Error by layer</h2>
<img alt="A heat map of each matrix's error" src="{{ errors }}">
{% if samples %}<h2>Samples</h2>{% endif %}
{% for prompt, answers in samples.items() %}
<h3 class="text">{{ prompt }}</h3>
<div class="samples">
{% for label, sample in answers %}<div><b>{{ label }}</b><p class="text">{{ sample.text }}</p>
<small>Ended by {{ sample.ended_by }}.
{% if sample.repetition is number %}{{ "%.0f" % (100 * sample.repetition) }}% repeats.{% endif %}
{% if sample.first_difference is number %}Leaves the float model's text after
{{ sample.first_difference }} tokens.{% endif %}</small></div>
{% endfor %}</div>
{% endfor %}
</html>
"""


def _embedded(figure: Figure) -> str:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=200)
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"


def to_html(
    settings: Sequence[runs.Setting], tables: dict[str, list[runs.Results]], notes: list[str]
) -> str:
    """The page. `tables` holds `runs.rows` by dataset, or under "" if nothing was scored."""
    sections = []
    for dataset, rows in tables.items():
        image = _embedded(plots.plot_quality(settings, dataset)) if dataset else None
        sections.append((dataset, runs.cells(rows), image))
    samples: dict[str, list[Any]] = {}
    for setting in settings:
        for sample in setting.runs[0]["samples"]:
            samples.setdefault(sample["prompt"], []).append((setting.label, sample))
    if len(settings) > MOST_MAPS:
        notes = [*notes, f"Errors by layer are shown for the {MOST_MAPS} smallest settings only."]
    all_runs = [run for setting in settings for run in setting.runs]
    template = Environment(autoescape=True).from_string(_PAGE)
    return template.render(
        settings=settings,
        count=len(all_runs),
        models=dict.fromkeys(run["config"]["model"] for run in all_runs),
        notes=notes,
        legend=LEGEND,
        sections=sections,
        errors=_embedded(plots.plot_layer_errors(settings[:MOST_MAPS])),
        samples=samples,
    )


def to_csv(rows: Sequence[runs.Results]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0].keys())
    writer.writerows(map(_escape_formula, row.values()) for row in rows)
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
