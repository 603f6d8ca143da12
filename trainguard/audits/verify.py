"""Compare a shipped model with the fingerprint of the run that trained it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainguard.checks.shipping.compare import Comparison
from trainguard.checks.shipping.facts import ShippedFileFacts, ShippedWeightFacts
from trainguard.checks.shipping.fingerprint import FILE, PREVIOUS_FILE, Fingerprint, fingerprint_path
from trainguard.checks.shipping.shipped import Shipped
from trainguard.core.facts.base import Facts
from trainguard.core.hits import Hit
from trainguard.core.ledger import Ledger
from trainguard.core.paths import DamagedFile, PathLike, UnreadableInput
from trainguard.core.privacy import private
from trainguard.core.settings import load_options
from trainguard.core.wording import counted, quoted
from trainguard.findings import Report
from trainguard.hf.model.checkpoint_files import folder_named
from trainguard.hf.model.pretrained import load_tokenizer
from trainguard.runtime.report_folder import GUARD_FOLDER
from trainguard.weights.run_folder import CheckpointFolder, checkpoints_of


def verify(
    shipped: Any,
    tokenizer: Any = None,
    *,
    run: PathLike,
    prompt: Any = None,
    generate: bool = False,
    ignore: Iterable[str] = (),
) -> Report:
    """Say how much of a guarded run's training is in a model, and what else differs from what was trained.

    Args:
        shipped: A saved folder, or a model or a pipeline as an app has loaded it. It is not changed.
        tokenizer: The tokenizer or the processor that the app uses, or a tokenizer's folder. By default, the folder's.
        run: The output_dir of the run.
        prompt: A prompt as the app builds it: a text, token ids or messages.
        generate: Whether to load the model too, and have it answer one prompt.
        ignore: Codes of checks to leave out.

    `figures["kept"]` is the share of the run's update that the weights hold. Raises ValueError if the run has no
    fingerprint that can be read, or the folder has no model.
    """
    ledger, path = Ledger(load_options(ignore=ignore)), _fingerprint_of(Path(run).expanduser())
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer, trust_remote_code=False)
    if isinstance(shipped, str | os.PathLike):
        shipped = _model_folder(os.path.expanduser(shipped))
    elif not isinstance(shipped, torch.nn.Module):
        if not isinstance(getattr(shipped, "model", None), torch.nn.Module):
            raise TypeError(f"verify needs a folder, a model or a pipeline, not {type(shipped).__name__}")
        # A pipeline holds a tokenizer and a feature extractor or an image processor, as a processor does.
        if tokenizer is None:
            tokenizer = getattr(shipped, "processor", None) or shipped
        shipped = shipped.model
    ledger.record(_hits(ledger, shipped, path, tokenizer, prompt, generate=generate))
    return ledger.report()


def verify_final_model(ledger: Ledger, folder: Path, checkpoint: Path | None) -> list[Hit]:
    """For `doctor`. The fingerprint may be left from an earlier run, unless it fits this run's last `checkpoint`."""
    path = fingerprint_path(folder) or fingerprint_path(folder.absolute().parent)
    try:
        if path is None:
            raise UnreadableInput("the run left no fingerprint, so the final model is not compared with it")
        if checkpoint is not None:
            run = Fingerprint.read(path)
            found = Shipped(checkpoint, None, run).compared_with(run)
            if found.trained and not found.is_match and found.checkpoint is None:
                raise UnreadableInput("the fingerprint in this folder is another run's")
        hits = _hits(ledger, _model_folder(str(folder)), path)
    except UnreadableInput as reason:
        ledger.note_gap("verify", reason.public_text)
        return []
    return hits if checkpoint else [hit.at_most_a_warning() for hit in hits]


def _hits(
    ledger: Ledger, model: Any, path: Path, tokenizer: Any = None, prompt: Any = None, *, generate: bool = False
) -> list[Hit]:
    """Run the checks on a folder or a loaded model. `path` is the fingerprint's."""
    run = Fingerprint.read(path)
    try:
        shipped = Shipped(model, tokenizer, run)
        facts = [_weights(ledger, shipped, run, path), *shipped.others()]
    except DamagedFile as damage:
        return ledger.run([ShippedFileFacts(damage=f"{private(damage.path)}: {damage.reason}")])
    if shipped.folder is not None:
        facts.append(ShippedFileFacts(damage=""))
    if prompt is not None:
        facts.append(shipped.prompt(prompt))
    if generate:
        answer, text = shipped.answer(prompt)
        facts.append(answer)
        if text:
            ledger.overview.lines["answer"] = f"it answers {private(quoted(text))}"
    return ledger.run(facts)


def _weights(ledger: Ledger, shipped: Shipped, run: Fingerprint, path: Path) -> Facts:
    found = shipped.compared_with(run)
    facts = shipped.weights(found, is_previous_run=_is_of_previous_run(shipped, found, path))
    if isinstance(facts, ShippedWeightFacts):
        ending = "finished at" if run.has_finished else "was last saved at"
        unread = f", and {len(found.unread):,} could not be read" if found.unread else ""
        line = f"{counted(facts.compared, 'tensor')} compared{unread}; the run {ending} step {run.step:,}"
        if facts.kept is not None and not facts.why_no_update and facts.error < 0.15:
            ledger.overview.figures["kept"] = facts.kept
            line = f"the weights hold {round(100 * facts.kept)}% of the run's update; {line}"
        ledger.overview.figures["tensors_compared"] = facts.compared
        ledger.overview.lines["weights"] = line
    return facts


def _is_of_previous_run(shipped: Shipped, found: Comparison, path: Path) -> bool:
    if not found.is_match and found.checkpoint is None and path.name == FILE:
        with suppress(UnreadableInput):
            earlier = shipped.compared_with(Fingerprint.read(path.with_name(PREVIOUS_FILE)))
            return earlier.is_match or earlier.checkpoint is not None
    return False


def _fingerprint_of(run: Path) -> Path:
    if not run.exists():
        raise UnreadableInput(f"{run}: no such folder")
    if path := fingerprint_path(run):
        return path
    if trials := sorted(run.glob(f"{GUARD_FOLDER}/*/{FILE}")):
        raise UnreadableInput(f"{run}: it holds the trials of a search; give one, such as {trials[0].parent}")
    raise UnreadableInput(
        f"{run}: it has no {GUARD_FOLDER}/{FILE}, so there is nothing to compare with. "
        "A run with TrainGuard() writes that at each save and at its end, unless save_report=False"
    )


def _model_folder(name: str) -> Path:
    path = folder_named(name)
    if path is None:
        raise UnreadableInput(f"{name}: " + ("give the model's folder" if Path(name).is_file() else "no such folder"))
    # PEFT saves an adapter that is not called "default" in a subfolder.
    with suppress(DamagedFile):
        files = CheckpointFolder(path).weight_files()
        if files:
            return files[0].parent if files[0].name.startswith("adapter_model") else path
        if not any(path.glob("*.safetensors")) and not (path / "adapter_config.json").exists():
            latest = "".join(f"; try {folder.path}" for folder in checkpoints_of(path)[-1:])
            raise UnreadableInput(f"{name}: it holds no model or adapter in safetensors files{latest}")
    return path
