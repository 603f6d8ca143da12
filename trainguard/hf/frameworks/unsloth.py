"""Unsloth: it runs TRL's source again under other names, so its trainers do what TRL's do."""

from trainguard.hf.frameworks import trl
from trainguard.hf.frameworks.profile import Profile

_COPIES = {prefix + name: kind for name, kind in trl.PROFILE.trainers.items() for prefix in ("", "Unsloth", "_Unsloth")}

PROFILE = Profile("Unsloth", "[Uu]nsloth", {**_COPIES, "UnslothTrainer": trl.SFT}, trl.PROFILE.fallback)
