#!/usr/bin/env bash
# tests/stacks/loops.sh VENV: the rest of this stack, which a list of pins cannot say.
set -euo pipefail
# Their own requirements would replace NumPy and huggingface_hub, and add the OpenCV that needs a display.
"$1/bin/pip" install --quiet --no-compile --no-deps ai2-olmo==0.6.0 cached_path==1.8.10 mmengine==0.10.7
