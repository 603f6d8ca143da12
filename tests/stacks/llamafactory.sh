#!/usr/bin/env bash
# tests/stacks/llamafactory.sh VENV: the rest of this stack, which a list of pins cannot say.
set -euo pipefail
# Its own requirements would add a web interface and replace torch.
"$1/bin/pip" install --quiet --no-deps llamafactory==0.9.5
# It imports torchaudio and uses it only for audio. The published build does not load beside a CPU build of torch.
touch "$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torchaudio.py"
