"""Real corpora and a real model. These skip where `$QUANT_DATA_DIR` is not set."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import REAL_ENVIRONMENT, STARTED_IN

MIRROR = REAL_ENVIRONMENT.get("QUANT_DATA_DIR")
pytestmark = pytest.mark.skipif(
    not MIRROR, reason="QUANT_DATA_DIR names no mirror of C4 and WikiText-2"
)


def test_distilgpt2_on_c4_and_wikitext():
    environment = REAL_ENVIRONMENT | {
        "QUANT_DATA_DIR": str(STARTED_IN / Path(MIRROR).expanduser()),
        "QUANT_CACHE_DIR": os.environ["QUANT_CACHE_DIR"],
        "OMP_NUM_THREADS": "1",
    }
    settings = "model=distilbert/distilgpt2 method=gptq dataset=c4 nsamples=16 seqlen=256 json=true"
    scoring = "eval.windows=4 eval.seqlen=256 eval.max_new_tokens=8"
    arguments = [sys.executable, "-m", "quant.run", *settings.split(), *scoring.split()]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    if "Cannot find the model" in done.stderr:
        pytest.skip("distilgpt2 cannot be downloaded")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    score = results["eval"]["wikitext2"]
    assert results["calibration"]["tokens"] == 4096
    assert score["perplexity"] < 1.25 * score["float_perplexity"] < 125
    assert len(results["samples"][0]["text"].split()) >= 4  # after a colon it writes blank lines
