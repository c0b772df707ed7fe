"""Write a copy of a checkpoint with the repairs that the checks have made in memory."""

from dataclasses import replace
from pathlib import Path

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.checks.text import TEXT_KINDS
from quant.diagnosis.findings import Findings, Remedy
from quant.formats import Format, open_model
from quant.formats.awq import AutoRoundAwq
from quant.formats.card import Converted, write_card
from quant.formats.converter import contents_of
from quant.formats.destinations import destinations
from quant.formats.gptq import Gptq
from quant.model import LazyModel
from quant.utils.console import Fallbacks

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def repair(
    checkpoint: Checkpoint, reference: LazyModel | None, out: Path, findings: Findings
) -> str | None:
    """Write the copy to `out` and record it in `findings`, or return why that cannot be done."""
    if unrepaired := findings.unrepaired():
        return f"the {unrepaired[0].kind} finding cannot be undone exactly"
    model = checkpoint.open()
    reader = model.packed
    if reader is None:
        return "the model is not packed"
    if reader.is_reordered() and not reader.format.reorders:
        return "only GPTQ is written with act-order groups, so export to that first"

    format: Format = replace(reader.format, dtype=checkpoint.config.dtype)
    schemes = reader.schemes
    if isinstance(format, Gptq | AutoRoundAwq):  # a file's symmetry decides its one convention
        format = Gptq("gptq")
        is_symmetric = reader.is_symmetric
        schemes = {name: replace(own, symmetric=is_symmetric) for name, own in schemes.items()}
    changes = dict(checkpoint.changes)
    companion = reference if findings.has(*TEXT_KINDS) else None
    if companion:
        changes |= {key: getattr(companion.skeleton.config, key, None) for key in _TOKEN_IDS}
    contents = contents_of(model, reader, schemes)
    format.write(out, replace(contents, changes=changes, companion=companion))
    runtimes = destinations(open_model(str(out), "cpu"))
    card = Converted(bits_per_weight=format.bits_per_weight(model, schemes), runtimes=runtimes)
    write_card(out, format, card, (companion or model).can_chat, Fallbacks())
    for finding in findings.items:
        if finding.repaired:
            finding.remedy, finding.detail = Remedy.USE_COPY, out
    findings.repaired = str(out)
    return None
