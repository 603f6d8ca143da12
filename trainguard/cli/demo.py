"""`trainguard demo`."""

import os

from trainguard.core.settings.file import SETTINGS_VARIABLE


def demo() -> None:
    """Show three failures without and with the guard, on a tiny model. Needs no network and no file."""
    os.environ.update(
        HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false", TQDM_DISABLE="1"
    )
    # It shows what the guard does by default, whatever the settings of this folder are.
    os.environ[SETTINGS_VARIABLE] = os.devnull
    from trainguard.cli.demo_runs import play

    play()
