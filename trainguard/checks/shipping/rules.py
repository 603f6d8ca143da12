"""How a shipped model differs from the one that was trained."""

import re
from collections.abc import Mapping
from typing import Any

from trainguard.checks.shipping.facts import (
    ShippedAnswerFacts,
    ShippedConfigFacts,
    ShippedFileFacts,
    ShippedModeFacts,
    ShippedProcessorFacts,
    ShippedPromptFacts,
    ShippedStopFacts,
    ShippedTokenizerFacts,
    ShippedWeightFacts,
    TrainedFormat,
)
from trainguard.core.needs import Need
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, Skip, check
from trainguard.core.wording import counted, listed, of_all, quoted
from trainguard.findings import Edit, Severity

_UPDATE = Need("trained weights that can be read", lambda facts: facts.why_no_update)
_BASE = Need("the base's weights", lambda facts: facts.why_no_base)
_LOAD = "model = PeftModel.from_pretrained(base, ADAPTER_FOLDER)"
_SAVE_TOKENIZER = "call tokenizer.save_pretrained(FOLDER) with the tokenizer that the trainer used"
_SCALED, _BASE_DIFFERS, _DIFFER = "shipped-update-scaled", "shipped-on-other-base", "shipped-weights-differ"
_ROUNDED = "shipped-update-rounded"


def _share(facts: ShippedWeightFacts) -> str:
    share = f"it holds {round(100 * (facts.kept or 0))}% of the run's update"
    right = (facts.kept or 0) / facts.gain if facts.is_scaled and facts.gain > 0.05 else 1
    return share + (
        f", and a right copy in {facts.precision} holds {right:.0%}" if facts.precision and right < 0.95 else ""
    )


def _base(facts: ShippedWeightFacts) -> str:
    return "the model that the run started from" + (f", {private(quoted(facts.base))}" if facts.base else "")


def _of_adapter(facts: ShippedWeightFacts, cause: str, fix: str) -> tuple[str, str]:
    """This cause and fix, unless the adapter's config has changed. A converted adapter's may, so that is no check."""
    if not facts.adapter_changes:
        return cause, fix
    changes, edits = _changes(facts.adapter_changes)
    return f"in the adapter's config, {changes}", f"set {', '.join(map(str, edits))} there, or load with {_LOAD}"


def _changes(differences: Mapping[str, tuple[Any, Any]]) -> tuple[str, list[Edit]]:
    changes = (f"{key} is {shipped!r}, and was {trained!r}" for key, (trained, shipped) in differences.items())
    return "; ".join(changes), [Edit(key, trained) for key, (trained, _) in differences.items()]


@check("shipped-files-damaged", Severity.ERROR)
def shipped_files_damaged(facts: ShippedFileFacts) -> Problem | None:
    """A file of the shipped folder is missing or cut, or transformers cannot parse it."""
    if not facts.damage:
        return None
    cause = (
        "a copy or an upload was cut short, a file was left out or badly edited, or Git LFS left a pointer in its place"
    )
    return Problem("a file of the folder is missing or damaged", cause, "copy or save it again", evidence=facts.damage)


@check(
    "shipped-untrained",
    Severity.ERROR,
    explains=["shipped-weights-new", _SCALED, _DIFFER, _ROUNDED, "shipped-other-checkpoint"],
    needs=[_UPDATE],
)
def shipped_untrained(facts: ShippedWeightFacts) -> Problem | None:
    """Weights that the run trained are as they were before it: the adapter was never loaded, or the base was shipped.

    A tensor counts if it is ten times nearer to its start than a right copy in the same precision would be.
    """
    is_lost = bool(facts.untrained) if facts.kept is None else abs(facts.gain) < 0.05 and facts.error < 0.15
    if not facts.untrained and not is_lost:
        return None
    evidence = f"{of_all(len(facts.untrained), facts.trained, 'trained tensor')} as at the start"
    evidence = f"{evidence}: {listed(facts.untrained)}" if facts.untrained else _share(facts)
    if not is_lost:
        cause = "they were left out of the save or the load, or a file is from before the training"
        fix = "save the whole model again with trainer.save_model(FOLDER), and load it with from_pretrained"
        if facts.trained_adapter:
            cause = "the adapter's config no longer names them, their keys do not match, or they are in no adapter"
            fix = f"load with {_LOAD}, and leave its config as saved; list other trained layers in modules_to_save"
        return Problem("a part of the training is not in the model", *_of_adapter(facts, cause, fix), evidence=evidence)
    cause = "this is the model that the run started from"
    fix = "save with trainer.save_model(FOLDER) after train(), and pass that folder to from_pretrained"
    if facts.is_adapter_disabled:
        cause, fix = (
            "the adapter is disabled",
            "call model.enable_adapter_layers(), and leave any disable_adapter() block",
        )
    elif facts.inactive_adapters:
        cause = f"another adapter is active, and {listed(map(quoted, facts.inactive_adapters))} is only loaded"
        fix = f"call model.set_adapter({quoted(facts.inactive_adapters[-1])}), if that is the trained one"
    elif facts.trained_adapter and facts.holds_adapter:
        cause = "the adapter adds nothing: it is a new one, as get_peft_model makes, or a load does not find its keys"
        fix = f"load the trained one with {_LOAD}, from a folder that trainer.save_model wrote"
    elif facts.trained_adapter:
        cause = "the adapter was never loaded, or was dropped without a merge"
        cause += ", or the merge into quantized weights rounded it away" if facts.precision == "quantized" else ""
        fix = f"load with {_LOAD}" + (", and save model.merge_and_unload()" if facts.is_folder else "")
    what = "the adapter's training" if facts.trained_adapter else "the training"
    return Problem(f"none of {what} is in the model", cause, fix, evidence=evidence)


@check("shipped-weights-new", Severity.ERROR, explains=[_DIFFER])
def shipped_weights_new(facts: ShippedWeightFacts) -> Problem | None:
    """A head or other weights are missing or were made anew, so they are random after a load.

    A warning if the run trained none of them.
    """
    if not facts.missing and not facts.new:
        return None
    names = (*facts.missing, *facts.new)
    cause = "they were not saved, or the model was loaded with another class, num_labels or vocabulary size"
    fix = "save with trainer.save_model(FOLDER), load with the class that was trained, and resize nothing afterward"
    if facts.trained_adapter:
        fix += "; an adapter holds such layers only if they are in modules_to_save"
    if len(facts.missing) > facts.compared:
        cause = "it is another architecture, or its keys carry the name of a wrapper: PEFT's, DDP's or torch.compile's"
        fix = "save with trainer.save_model(FOLDER), or with save_pretrained on the unwrapped or merged model"
    return Problem(
        f"{counted(len(names), 'weight')} of the trained model " + ("missing" if facts.missing else "made anew"),
        cause,
        fix,
        evidence=listed(names),
        severity=None if facts.is_new_trained else Severity.WARNING,
    )


@check("shipped-other-checkpoint", Severity.WARNING, explains=[_SCALED, _DIFFER, _ROUNDED], needs=[_UPDATE])
def shipped_other_checkpoint(facts: ShippedWeightFacts) -> Problem | None:
    """The weights are those of another checkpoint than the run ended with, or of the previous run in its output_dir.

    It is info for the checkpoint that is best by the run's own metric.
    """
    fix = "deploy what trainer.save_model(FOLDER) writes after train()"
    if facts.is_previous_run:
        cause = "output_dir was used again, and these files are left from the run before"
        return Problem("the weights are those of the previous run in this output_dir", cause, fix)
    if facts.checkpoint is None:
        return None
    is_best = facts.checkpoint == facts.best_step
    ending = f"the best one, of step {facts.best_step:,}" if facts.checkpoint == facts.step else f"step {facts.step:,}"
    return Problem(
        f"the weights are those of checkpoint-{facts.checkpoint}, and the run ended with {ending}",
        "that is the best by the run's metric"
        if is_best
        else "another checkpoint was taken; sorted as text, checkpoint-900 comes after checkpoint-1000",
        "keep it" if is_best else fix,
        evidence=_share(facts),
        severity=Severity.INFO if is_best else None,
    )


@check(_SCALED, Severity.ERROR, explains=[_DIFFER, _ROUNDED], needs=[_UPDATE])
def shipped_update_scaled(facts: ShippedWeightFacts) -> Problem | None:
    """The trained update is in the model twice, or times another factor.

    It takes a factor that is off by 2%, or by 15% in half precision. Any factor but a whole multiple is a warning,
    since some scale an adapter on purpose.
    """
    if not facts.is_scaled or (facts.precision == "quantized" and facts.gain < 1):
        return None
    alpha = "lora_alpha, r or use_rslora is not the trained one"
    fix = f"load the adapter once, with its own config, onto {_base(facts)}"
    if facts.trained_adapter and facts.gain > 1.5 and abs(facts.gain - round(facts.gain)) < 0.1:
        times = "twice" if round(facts.gain) == 2 else f"{round(facts.gain)} times"
        cause = f"the adapter was merged {times}, or loaded onto a model that it is merged into; or {alpha}"
        if facts.is_folder and facts.holds_adapter:
            fix += "; keep a merged model in another folder than its adapter"
        return Problem(f"the adapter is applied {times}", *_of_adapter(facts, cause, fix), evidence=_share(facts))
    cause = f"{alpha}, or the adapter was given a weight or a scale"
    if not facts.trained_adapter:
        cause, fix = (
            "the weights were averaged with those of the start",
            "deploy what trainer.save_model(FOLDER) writes",
        )
    message = f"the trained update is scaled by {facts.gain:.2f}"
    return Problem(message, *_of_adapter(facts, cause, fix), evidence=_share(facts), severity=Severity.WARNING)


@check(_BASE_DIFFERS, Severity.ERROR, explains=[_DIFFER, _ROUNDED, _SCALED], needs=[_BASE])
def shipped_on_other_base(facts: ShippedWeightFacts) -> Problem | None:
    """The adapter sits on another base than it was trained on.

    Weights that the run froze differ by more than rounding, or the update is all there and the adapted layers differ
    all the same. It is a warning if they differ by less than 1% of their size.
    """
    if not facts.trained_adapter:
        raise NotApplicable
    has_update = facts.kept is not None and abs(facts.gain - 1) <= max(0.1, 4 * facts.error)
    is_off_below = facts.differing and has_update and facts.has_finished and not facts.is_adapter_off
    if facts.is_tie_off or not (facts.frozen_differing or is_off_below):
        return None
    names = (*facts.frozen_differing, *facts.differing)
    return Problem(
        "the base model is not the one that the adapter was trained on",
        "it is another model, revision or fine-tune, such as the base in place of the instruct model; "
        "or a further adapter is applied",
        f"load the adapter onto {_base(facts)}",
        evidence=f"{of_all(len(names), facts.compared, 'tensor')} differ, by {facts.distance:.2%}: {listed(names)}",
        severity=None if facts.distance >= 0.01 else Severity.WARNING,
    )


@check(_DIFFER, Severity.ERROR, explains=[_ROUNDED], needs=[_UPDATE])
def shipped_weights_differ(facts: ShippedWeightFacts) -> Problem | None:
    """The weights are not finite, or differ from the trained ones in a way that no other check explains.

    It is a warning if half of the update is there, or if the run did not finish, since its fingerprint then ends at its
    last save.
    """
    if facts.not_finite:
        cause, fix = "a cast to float16 overflowed, or a merge failed", "merge and save in bfloat16 or float32"
        return Problem("some weights are not finite", cause, fix, evidence=listed(facts.not_finite))
    if not (names := (*facts.differing, *facts.frozen_differing)):
        return None
    cause = "they are from another run, or were trained, merged, pruned or edited after this one"
    fix = "check that this is the model's own run, and deploy what trainer.save_model(FOLDER) writes after train()"
    if facts.is_tie_off and facts.trained_adapter:
        cause = "the input embeddings and the head are tied, so what was trained for one of them now acts on both"
        fix = "deploy the adapter unmerged, or clone the head's weight and set tie_word_embeddings=False, then merge"
    elif not facts.has_finished:
        cause = f"the run's fingerprint ends at its save of step {facts.step:,}, so they may be later ones; or {cause}"
    return Problem(
        "the weights are not those that this run trained",
        *_of_adapter(facts, cause, fix),
        evidence=f"{_share(facts)}; {of_all(len(names), facts.compared, 'tensor')} differ: {listed(names)}",
        severity=None if facts.has_finished and (facts.kept or 0) < 0.5 else Severity.WARNING,
    )


@check(_ROUNDED, Severity.WARNING, needs=[_UPDATE])
def shipped_update_rounded(facts: ShippedWeightFacts) -> Problem | None:
    """A merge or a cast to a lower precision has rounded much of the update away.

    That can be harmless, since the largest changes survive. It is info if under 95% of the update is kept, and a
    warning under half.
    """
    kept = 1.0 if facts.kept is None else facts.kept + 2 * facts.error
    # Quantization shrinks an update as a whole, so there a scaled update is rounding too.
    is_scaled_otherwise = facts.is_scaled and facts.precision != "quantized"
    if not facts.precision or kept >= 0.95 or facts.untrained or is_scaled_otherwise:
        return None
    fix = "save in float32, or in float16, which keeps 8 times finer steps than bfloat16"
    if facts.trained_adapter:
        fix = "deploy the adapter unmerged, or load the base with dtype=torch.float32 for the merge and save it so"
    return Problem(
        f"the {facts.precision} weights keep {max(facts.kept or 0, 0):.0%} of the trained update",
        "most changes are smaller than the gap between two values of that type, and were rounded away",
        f"compare the model's eval loss with the run's; if it is worse, {fix}",
        severity=None if kept < 0.5 else Severity.INFO,
    )


@check("shipped-config-differs", Severity.WARNING)
def shipped_config_differs(facts: ShippedConfigFacts) -> Problem | None:
    """A setting that shapes the forward pass is not the trained one, or the folder has no config.json.

    Dropout, the dtype, the cache and other settings of training are not compared. Of an encoder-decoder's generation
    config, the tokens that the decoder starts from are. It is info for another
    `max_position_embeddings`, and for a padding token, problem type or language that an adapter's folder cannot hold.
    """
    if facts.shipped_names is None:
        fix = "save with model.save_pretrained(FOLDER), which writes it"
        cause = "only the weights were saved or copied"
        return Problem("the folder has no config.json", cause, fix, severity=Severity.ERROR)
    if not facts.differences:
        return None
    minor = (
        "max_position_embeddings",
        *(("pad_token_id", "problem_type", "language", "task") if facts.holds_adapter else ()),
    )
    evidence, edits = _changes(facts.differences)
    cause, place = "the config was edited, or is the base model's", "in the config"
    if facts.holds_adapter:
        cause, place = "an adapter is saved without a config, so the base's own is loaded", "as the base is loaded"
    return Problem(
        f"the config differs from the trained one in {listed(facts.differences)}",
        cause,
        f"set {', '.join(map(str, edits))} {place}",
        evidence=evidence,
        edits=edits,
        severity=Severity.INFO if all(key.endswith(minor) for key in facts.differences) else None,
    )


@check("shipped-class-names-differ", Severity.ERROR)
def shipped_class_names_differ(facts: ShippedConfigFacts) -> Problem | None:
    """`id2label` gives the trained classes in another order, so every prediction gets a wrong name.

    It is a warning if the names are lost or are others, and info for an adapter's folder, which cannot hold them.
    """
    trained, shipped = list(facts.trained_names), list(facts.shipped_names or ())
    if facts.shipped_names is None or all(re.fullmatch(r"LABEL_\d+", name) for name in trained):
        raise NotApplicable
    if [name.casefold() for name in trained] == [name.casefold() for name in shipped]:
        return None
    places = {name.casefold(): number for number, name in enumerate(trained)}
    is_mixed_up = any(places.get(name.casefold(), number) != number for number, name in enumerate(shipped))
    cause = "id2label was written by hand, or the model was loaded without it"
    if facts.holds_adapter:
        cause = "an adapter is saved without a config, so the base's own is loaded"
    return Problem(
        "the class names are in another order than was trained"
        if is_mixed_up
        else "the class names are not the trained ones",
        cause,
        f"pass id2label={private(dict(enumerate(trained)) if len(trained) <= 20 else '...')} to from_pretrained",
        evidence=f"trained: {private(listed(trained, 6))}; shipped: {private(listed(shipped, 6) or 'none')}",
        severity=Severity.INFO if facts.holds_adapter else None if is_mixed_up else Severity.WARNING,
    )


@check(
    "shipped-tokenizer-differs",
    Severity.ERROR,
    explains=["shipped-template-differs", "prompt-not-as-trained", "shipped-stop-token-lost"],
)
def shipped_tokenizer_differs(facts: ShippedTokenizerFacts) -> Problem | None:
    """The tokenizer is missing, or gives other ids than the trained one.

    It is a warning if it is missing, or differs only in the special tokens that it puts around a text. Further added
    tokens are no finding, nor is a generative model's tokenizer that no longer appends EOS.
    """
    trained, shipped = facts.trained, facts.shipped
    if shipped is None:
        cause = "model.save_pretrained does not save the tokenizer, and the base's may not be the trained one"
        message = "the folder has no tokenizer that can be loaded"
        return Problem(message, cause, _SAVE_TOKENIZER, evidence=facts.why_missing, severity=Severity.WARNING)
    cause = "the folder has no tokenizer, so the base's is loaded" if facts.is_of_base else ""
    lost = [number for number, token in trained.added.items() if shipped.added.get(number) != token]
    if trained.vocabulary != shipped.vocabulary:
        evidence = f"it has {shipped.size:,} tokens, and the trained one had {trained.size:,}"
        message, cause = "the tokenizer has another vocabulary", cause or "it is another model's tokenizer"
        return Problem(message, cause, _SAVE_TOKENIZER, evidence=evidence)
    if lost:
        cause = cause or "it is the base's tokenizer, or the tokens were added again in another order"
        message = f"the tokenizer lacks {counted(len(lost), 'added token')} of the run, or gives them other ids"
        return Problem(message, cause, _SAVE_TOKENIZER, evidence=f"id {listed(lost, 8)}")
    if list(trained.ids) != list(shipped.ids):
        cause = cause or "a setting such as do_lower_case, add_prefix_space or legacy differs, or its class does"
        evidence = f"a fixed text gives {len(shipped.ids)} tokens, and gave {len(trained.ids)} other ones"
        return Problem("the tokenizer splits text in another way", cause, _SAVE_TOKENIZER, evidence=evidence)
    has_same_end = list(trained.after) == list(shipped.after) or (facts.generates and not shipped.after)
    if facts.only_decodes or (list(trained.before) == list(shipped.before) and has_same_end):
        return None
    return Problem(
        "the tokenizer puts other special tokens around a text",
        cause or "add_bos_token, add_eos_token or the language differs",
        _SAVE_TOKENIZER,
        evidence=f"{shipped.before} before and {shipped.after} after it; trained: {trained.before} and {trained.after}",
        severity=Severity.WARNING,
    )


@check("shipped-template-differs", Severity.WARNING)
def shipped_template_differs(facts: ShippedTokenizerFacts) -> Problem | None:
    """The chat template is missing, or renders a chat to other tokens than the trained one.

    Templates are compared by what they render, so generation tags and spacing in their source do not count. It is info
    if they differ only for tools, and if the run's rows were not in the template's format at all.
    """
    if facts.shipped is None:
        raise Skip("there is no tokenizer")
    trained, shipped = facts.trained, facts.shipped
    if not trained.chats or facts.format.uses_template is False:
        if not (facts.generates and shipped.chats and (facts.format.start or facts.format.end)):
            raise NotApplicable
        cause = "the run's prompts had a format of their own, and a chat server would apply the template in its place"
        fix = "build prompts as in training, or set tokenizer.chat_template to that format"
        return Problem("the chat template is not the format that was trained", cause, fix, severity=Severity.INFO)
    changed = [name for name, chat in trained.chats.items() if shipped.chats.get(name) != chat]
    if not changed:
        return None
    cause = "it is the base model's tokenizer, the template was replaced, or chat_template.jinja was not copied"
    if not shipped.chats:
        return Problem("the tokenizer has no chat template, and the run was trained with one", cause, _SAVE_TOKENIZER)
    evidence = f"it differs for {listed(changed, 5)}"
    if trained.generation_prompt != shipped.generation_prompt:
        now, before = quoted(shipped.generation_prompt), quoted(trained.generation_prompt)
        evidence = f"a question is followed by {now}, and was followed by {before}"
    severity = Severity.INFO if changed == ["tools"] else None
    return Problem("the chat template is not the trained one", cause, _SAVE_TOKENIZER, evidence, severity=severity)


@check("shipped-processor-differs", Severity.WARNING)
def shipped_processor_differs(facts: ShippedProcessorFacts) -> Problem | None:
    """The settings that prepare images or sound are missing, or are not the trained ones."""
    fix = "call processor.save_pretrained(FOLDER) with the processor that the trainer used"
    if facts.differences is None:
        return Problem("the folder has no image or audio processor", "only the model or the tokenizer was saved", fix)
    if not facts.differences:
        return None
    evidence, edits = _changes(facts.differences)
    return Problem(
        f"the processor differs from the trained one in {listed(facts.differences)}",
        "the folder has none, so the base's is loaded" if facts.is_of_base else "it is the base's, or was edited",
        f"{fix}, or set {', '.join(map(str, edits))}",
        evidence=evidence,
        edits=edits,
    )


@check("shipped-stop-token-lost", Severity.WARNING, explains=["generation-does-not-stop"])
def shipped_stop_token_lost(facts: ShippedStopFacts) -> Problem | None:
    """After a load, generate() does not stop on the token that ends the trained answers.

    It reads `generation_config.json`, or else `config.json`, and never asks the tokenizer. An adapter gets its base's.
    """
    if not facts.trained:
        raise NotApplicable
    if set(facts.trained) & set(facts.stop_ids):
        return None
    token, name = next(iter(facts.trained.items()))
    edit = Edit("eos_token_id", [token, *facts.stop_ids])
    cause = "the generation config is the base model's, or was replaced"
    fix = f"set {edit} in " + ("generation_config.json" if facts.is_folder else "model.generation_config")
    if facts.is_folder and facts.holds_adapter:
        cause = "a load reads no generation config from an adapter's folder, so the base's holds"
        fix = f"pass {edit} to generate(), or merge the adapter and set it in model.generation_config before the save"
    return Problem(
        f"generation will not stop on {private(name)} (id {token}), which ends the trained answers",
        cause,
        fix,
        evidence=f"it stops on id {listed(facts.stop_ids, 8)}" if facts.stop_ids else "it stops on no token",
        edits=[edit],
    )


@check("shipped-in-training-mode", Severity.WARNING)
def shipped_in_training_mode(facts: ShippedModeFacts) -> Problem | None:
    """A loaded model has dropout or batch norm in training mode, so its outputs vary from call to call."""
    if not facts.in_training:
        return None
    return Problem(
        "dropout or batch norm is in training mode",
        "train(), get_peft_model and is_trainable=True leave a model in training mode",
        "call model.eval()",
        evidence=f"in {listed(facts.in_training)}",
    )


@check("prompt-not-as-trained", Severity.WARNING, explains=["generation-does-not-stop"])
def prompt_not_as_trained(facts: ShippedPromptFacts) -> Problem | None:
    """The app's prompt is not in the format of the trained prompts.

    That format is read from the run's first 32 rows: the template's markers, the text that they all start with, and the
    last line before each answer. A system prompt where the run had none of its own is info. BOS tokens are counted only
    in a prompt that is given as token ids.
    """
    trained, text = facts.format, facts.text
    if not (trained.response_marker or trained.start or trained.end or trained.uses_template is False):
        raise Skip("the run's first rows showed no format that they all share")
    fix = "build it with the code that built the trained prompts; `trainguard.show(trainer)` prints one"
    if trained.response_marker:
        fix = "build it with tokenizer.apply_chat_template(messages, add_generation_prompt=True)"
        if fault := _fault_of_chat(text, trained):
            return Problem(*fault, fix, evidence=f"it ends with {private(quoted(text[-40:]))}")
    elif facts.has_template_markers:
        return Problem("the prompt is in the chat template's format", "the run's rows were not", fix)
    count, wanted = facts.leading_bos, trained.leading_bos
    if count is not None and wanted is not None and count != wanted:
        return Problem(
            f"the prompt starts with {counted(count, 'BOS token')}, and the trained ones with {wanted}",
            "the tokenizer adds one unless add_special_tokens=False, and a template may write one too",
            f"tokenize it with add_special_tokens={count < wanted}",
        )
    if trained.end and not trained.end.is_same(text[-trained.end.length :]):
        cause = f"they all end with the same line of {trained.end.length} characters, to the last space"
        evidence = f"it ends with {private(quoted(text[-40:]))}"
        return Problem("the prompt does not end as the trained prompts do", cause, fix, evidence=evidence)
    if not trained.start or trained.start.is_same(text[: trained.start.length]):
        return None
    cause = f"they all start with the same {trained.start.length} characters"
    if trained.response_marker:
        cause, fix = "its system prompt is missing or is another", "give it the system prompt that the run had, if any"
    return Problem(
        "the prompt does not start as the trained prompts do",
        cause,
        fix,
        evidence=f"it starts with {private(quoted(text[:40]))}",
        severity=Severity.INFO if trained.response_marker and not trained.has_system_prompt else None,
    )


def _fault_of_chat(text: str, trained: TrainedFormat) -> tuple[str, str] | None:
    """The message and the cause. A prompt may go on into the answer, as a prefill does."""
    _, asked, last_turn = text.rpartition(trained.instruction_marker or text)
    _, opened, answer = (last_turn if trained.instruction_marker else text).rpartition(trained.response_marker)
    if not asked:
        return "the prompt is not in the trained chat format", "it is plain text, or was rendered by another template"
    if not opened or any(closer.strip() in answer for closer in trained.closers):
        return "the prompt does not open the assistant's turn", f"it must end with {quoted(trained.response_marker)}"
    if answer and not answer.strip():
        return (
            "the prompt ends with white space that was not trained",
            f"it must end with {quoted(trained.response_marker)}",
        )
    return None


@check("generation-does-not-stop", Severity.WARNING)
def generation_does_not_stop(facts: ShippedAnswerFacts) -> Problem | None:
    """Under `--generate`, the loaded model's greedy answer is empty, or does not end within 256 tokens."""
    if facts.has_stopped and facts.tokens > 1:
        return None
    return Problem(
        "the answer is empty" if facts.has_stopped else f"the answer does not stop within {facts.tokens} tokens",
        "the prompt is unlike the trained ones, or the run was too short to teach where an answer ends",
        "try a prompt like the trained ones; if that fails too, train for longer",
    )
