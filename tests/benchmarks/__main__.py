"""python -m tests.benchmarks [PART ...]: print the tables of docs/performance.md."""

import os
import sys

# Before NumPy, torch and the tokenizers start their thread pools.
os.environ.update(
    OMP_NUM_THREADS="1",
    RAYON_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TQDM_DISABLE="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
)

from tests.benchmarks import pretrained, rehearsal, short_step, speed

PARTS = {
    "step": short_step.table,
    "evaluations": short_step.evaluations,
    "speed": speed.ratios,
    "scale": speed.scaling,
    "rehearsal": rehearsal.table,
    "pretrained": pretrained.table,
}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"unknown part {min(unknown)!r}; the parts are {', '.join(PARTS)}")
for name in sys.argv[1:] or PARTS:
    PARTS[name]()
    print()
