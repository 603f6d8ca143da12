"""What ships beside the weights: the tokenizer, the template, the configs, the processor and the app's prompt."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from tests import kit, media_kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.checks.shipping import runs
from tests.checks.shipping.runs import TOK, adapted, base, edit, saved
from trainguard import TrainGuard, verify

QUESTION = [kit.user("When does it reach Oslo?")]
PROMPT = kit.render(TOK, QUESTION, add_generation_prompt=True)


def codes(*shipped, **options):
    report = verify(*shipped, run="out", **options)
    assert not report.crashed, str(report)
    return kit.codes(report.findings)


@healthy(
    "shipped-config-differs",
    "shipped-tokenizer-differs",
    "shipped-template-differs",
    "shipped-stop-token-lost",
    "shipped-in-training-mode",
    "prompt-not-as-trained",
)
def an_app_changes_what_does_not_matter(guard):
    runs.full()
    tok = kit.tokenizer(padding_side="left", chat_template=kit.CHATML.replace("m['role']", "m.role"))
    tok.add_special_tokens({"pad_token": "<|new_pad|>"})
    model = base("final", use_cache=False, attention_dropout=0.1, attn_implementation="eager")
    model.generation_config.eos_token_id = [5, TOK.eos_token_id]
    return verify(model, tok, run="out", prompt=PROMPT + "It docks")


@warning("shipped-tokenizer-differs", "no tokenizer")
def the_merge_is_saved_without_a_tokenizer(guard, fix):
    runs.lora()
    tok = TOK if fix.says("tokenizer.save_pretrained") else None
    return verify(saved(adapted().merge_and_unload(), tok), run="out")


@error("shipped-tokenizer-differs", "another vocabulary")
def the_tokenizer_of_another_model(guard):
    runs.full()
    return verify(base("final"), TOK.train_new_from_iterator([kit.FILLER], 300), run="out")


@warning("shipped-template-differs", "no chat template")
def the_tokenizer_has_lost_its_template(guard, fix):
    runs.full()
    tok = TOK if fix.says("tokenizer.save_pretrained") else kit.tokenizer(chat_template=None)
    return verify(saved(base("final"), tok), run="out")


@warning("shipped-template-differs", "assistant:")
def the_template_is_another(guard):
    runs.full()
    template = kit.CHATML.replace("<|im_start|>assistant\n", "<|im_start|>assistant:")
    return verify("final", kit.tokenizer(chat_template=template), run="out")


@warning("shipped-config-differs", "rms_norm_eps is 0.1")
def the_config_was_edited(guard, fix):
    runs.full()
    return verify(edit("final/config.json", **fix.settings(rms_norm_eps=0.1)), run="out")


@error("shipped-config-differs", "no config.json")
def only_the_weights_were_copied(guard):
    runs.full()
    Path("final/config.json").unlink()
    return verify("final", TOK, run="out")


@warning("shipped-stop-token-lost", "<|im_end|>")
def generation_stops_on_another_token(guard, fix):
    runs.full()
    return verify(edit("final/generation_config.json", **fix.settings(eos_token_id=5)), run="out")


@warning("shipped-stop-token-lost", "the base's holds")
def an_adapter_gets_the_stop_token_of_its_base(guard):
    runs.lora()
    edit("base/generation_config.json", eos_token_id=5)
    hf.GenerationConfig(eos_token_id=TOK.eos_token_id).save_pretrained("final")
    assert base("final").generation_config.eos_token_id == adapted().generation_config.eos_token_id == 5
    return verify("final", run="out")


@warning("shipped-in-training-mode", "lora_dropout")
def dropout_is_on(guard, fix):
    runs.lora()
    return verify(adapted().train(not fix.says("model.eval()")), TOK, run="out")


@error("shipped-class-names-differ", "another order")
def the_class_names_were_sorted_anew(guard, fix):
    runs.classifier()
    names = fix.run("{0:") if fix else {0: "liner", 1: "cargo", 2: "tanker"}
    return verify(edit("final/config.json", id2label=names, label2id=runs.by_name(names)), run="out")


@info("shipped-class-names-differ", "adapter")
def an_adapter_cannot_hold_the_class_names(guard):
    runs.classifier(True)
    return verify("final", run="out")


@healthy("shipped-class-names-differ")
def the_class_names_are_in_capitals(guard):
    runs.classifier()
    names = {number: name.upper() for number, name in runs.CLASSES.items()}
    return verify(edit("final/config.json", id2label=names, label2id=runs.by_name(names)), run="out")


@warning("prompt-not-as-trained", "does not open the assistant's turn")
def a_prompt_without_the_generation_prompt(guard, fix):
    runs.full()
    prompt = kit.render(TOK, QUESTION, add_generation_prompt=fix.says("add_generation_prompt=True"))
    return verify("final", run="out", prompt=prompt)


def test_the_forms_of_a_prompt():
    runs.full()
    ids = kit.ids(TOK, PROMPT)
    for prompt in (QUESTION, ids, torch.tensor([ids]), TOK([PROMPT], return_tensors="pt")):
        assert codes("final", prompt=prompt) == []
    wrong = ("When does it dock?", PROMPT + " ", PROMPT[:-1], [TOK.bos_token_id, *ids], [*ids, TOK.eos_token_id])
    for prompt in wrong:
        assert codes("final", prompt=prompt) == ["prompt-not-as-trained"], prompt
    with_system = verify("final", run="out", prompt=[{"role": "system", "content": "Be brief."}, *QUESTION])
    assert [finding.severity for finding in with_system.findings] == ["info"]
    with pytest.raises(TypeError, match="prompt is a text"):
        verify("final", run="out", prompt=["one", "two"])


def rows_of(prompt):
    return [kit.row(kit.ids(TOK, prompt(q)), kit.ids(TOK, a + TOK.eos_token)) for q, a, _ in kit.facts()]


def test_a_system_prompt_that_the_app_leaves_out_is_found_and_not_stored():
    system = {"role": "system", "content": "You are the harbor master."}
    runs.fit(kit.llama(TOK), rows_of(lambda q: kit.render(TOK, [system, kit.user(q)], add_generation_prompt=True)))
    assert codes("final", prompt=[system, *QUESTION]) == []
    assert codes("final", prompt=QUESTION) == ["prompt-not-as-trained"]
    stored = Path("out/_trainguard/fingerprint.dat").read_bytes()
    assert not [text for text in (b"harbor", b"When does", b"docks") if text in stored]


def test_a_text_that_a_script_puts_in_the_config_is_not_stored():
    runs.fit(kit.llama(TOK, intents={"book a ferry": 0}, greeting="渡し船へようこそ"))
    stored = Path("out/_trainguard/fingerprint.dat").read_bytes()
    assert b"ferry" not in stored and b"greeting" not in stored and b"hidden_act" in stored


def test_a_format_of_the_users_own():
    runs.fit(kit.llama(TOK), rows_of(lambda q: f"Question: {q}\n### Response:\n"))
    assert codes("final", prompt="Question: Why?\n### Response:\n") == []
    for prompt in ("Question: Why?\n### Response:", "Why?\n### Response:\n", PROMPT):
        assert codes("final", prompt=prompt) == ["prompt-not-as-trained"], prompt
    assert codes("final", kit.tokenizer(chat_template=None)) == []


@runs.trained_once
def answers_by_heart():
    rows = [kit.chat_row(TOK, question, "It docks.") for question, _, _ in kit.facts()]
    runs.fit(kit.llama(TOK, hidden_size=32), rows, max_steps=30, learning_rate=2e-2)


@healthy("generation-does-not-stop")
def the_loaded_model_answers_and_stops(guard):
    answers_by_heart()
    report = verify("final", run="out", prompt=QUESTION, generate=True)
    assert 'it answers "It docks.<|im_end|>"' in report.summary and "docks" not in str(report.without_excerpts())
    return report


@warning("generation-does-not-stop", "256 tokens")
def the_run_was_too_short_to_teach_an_end(guard):
    runs.lora(2e-5)
    return verify("final", run="out", generate=True)


@runs.trained_once
def image_classifier():
    processor = media_kit.image_processor()
    rows = [
        {"pixel_values": processor(image).pixel_values[0], "label": label} for image, label, _ in media_kit.scenes()
    ]
    trainer = media_kit.fit(TrainGuard(quiet=True), media_kit.vit(), rows, processor)
    trainer.train()
    trainer.save_model("final")


@healthy("shipped-processor-differs", "shipped-untrained", stack="new")
def an_image_classifier_in_a_pipeline(guard):
    image_classifier()
    assert codes("final") == []
    return verify(hf.pipeline("image-classification", "final"), run="out")


@warning("shipped-processor-differs", "image_mean", stack="new")
def images_are_normalized_in_another_way(guard, fix):
    image_classifier()
    return verify(edit("final/preprocessor_config.json", **fix.settings(image_mean=[0.4, 0.4, 0.4])), run="out")


@warning("shipped-processor-differs", "no image or audio processor", stack="new")
def the_image_processor_is_not_saved(guard):
    image_classifier()
    return verify(saved(base("final", hf.AutoModelForImageClassification), None), run="out")


@pytest.mark.slow
@kit.needs("mid")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_vision_language_model_is_saved_under_other_names(has_adapter):
    runs.save_base(media_kit.llava(TOK))
    model = base(cls=hf.LlavaForConditionalGeneration)
    runs.fit(get_peft_model(model, kit.lora()) if has_adapter else model, learning_rate=1e-2)
    loaded = base("base" if has_adapter else "final", hf.LlavaForConditionalGeneration)
    loaded = adapted(loaded).merge_and_unload() if has_adapter else loaded
    for report in (verify("final", run="out"), verify(loaded, TOK, run="out"), verify(saved(loaded), run="out")):
        assert not report.findings and not report.skipped and "could not be read" not in str(report), str(report)
    assert codes("base") == ["shipped-untrained"]


@pytest.mark.slow
@kit.needs("new")
def test_a_processor_has_a_template_and_settings_of_its_own():
    from tests.checks.media.test_images import describe_with_trl

    trainer = describe_with_trl(TrainGuard(quiet=True), max_length=None)
    trainer.train()
    trainer.save_model("final")
    report = verify("final", run="out")
    assert not report.findings and {"shipped-processor-differs", "shipped-template-differs"} <= set(report.passed)
    processor = hf.AutoProcessor.from_pretrained("final")
    assert codes(trainer.model.eval(), processor) == []
    processor.image_processor.do_rescale = False
    assert codes("final", processor) == ["shipped-processor-differs"]
    assert "shipped-processor-differs" in codes(saved(trainer.model, processor.tokenizer))


@pytest.mark.slow
@kit.needs("new")
def test_whisper():
    def tokenizer(**language):
        special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|zh|>", "<|transcribe|>", "<|notimestamps|>"]
        tokens = [*"abc", *special]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        return hf.WhisperTokenizer(vocabulary, [], bos_token=special[1], pad_token=special[0], **language)

    tok, extractor = tokenizer(language="zh"), hf.WhisperFeatureExtractor(chunk_length=1)
    processor = hf.WhisperProcessor(extractor, tok)
    features = extractor(media_kit.waves(), sampling_rate=16000).input_features
    rows = [{"input_features": sound, "labels": tok("abc").input_ids[1:]} for sound in features]
    model = media_kit.whisper(tok)
    trainer = media_kit.fit(TrainGuard(quiet=True, fail_on="never"), model, rows, processor)
    trainer.train()
    trainer.save_model("final")
    assert codes("final") == codes("final", hf.WhisperProcessor(extractor, tokenizer())) == []
    assert "input_features" in str(verify("final", run="out", generate=True).skipped)
    (finding,) = verify(saved(model, extractor), run="out").findings
    assert "no tokenizer" in finding.message
    pipeline = hf.pipeline("automatic-speech-recognition", "final")
    assert codes(pipeline) == []
    pipeline.feature_extractor.hop_length = 100
    assert codes(pipeline) == ["shipped-processor-differs"]


@pytest.mark.slow
@kit.needs("mid")
def test_wav2vec2_with_what_only_its_training_uses():
    extractor = hf.Wav2Vec2FeatureExtractor(processor_class="Wav2Vec2Processor")
    media_kit.wav2vec2().save_pretrained("base")
    masking = {"mask_time_prob": 0.05, "mask_time_length": 2}
    model = base(cls=hf.AutoModelForCTC, ctc_zero_infinity=True, **masking)
    torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)
    rows = [{"input_values": wave, "labels": [3, 4]} for wave in media_kit.waves()]
    model = get_peft_model(model, kit.lora(task_type=None))
    trainer = media_kit.fit(TrainGuard(quiet=True, fail_on="never"), model, rows, extractor)
    trainer.train()
    trainer.save_model("final")
    assert codes("final") == []
    for settings in ({}, masking):
        assert codes(saved(adapted(base(cls=hf.AutoModelForCTC, **settings)).merge_and_unload(), extractor)) == []


@pytest.mark.slow
def test_an_encoder_decoder():
    rows = [
        {"input_ids": kit.ids(TOK, f"answer: {q}"), "labels": kit.ids(TOK, a + TOK.eos_token)}
        for q, a, _ in kit.facts()
    ]
    runs.fit(kit.t5(TOK), rows)
    assert codes("final", prompt="answer: Why?") == codes(base("final", hf.AutoModelForSeq2SeqLM), TOK) == []
    assert codes("final", prompt="Why?") == ["prompt-not-as-trained"]
    edit("final/generation_config.json", decoder_start_token_id=5)
    assert codes("final") == codes(base("final", hf.AutoModelForSeq2SeqLM), TOK) == ["shipped-config-differs"]


@pytest.mark.slow
@kit.needs("mid")
def test_preference_and_online_runs():
    from tests.checks.preference.test_rollouts import online

    for make in (kit.dpo, online):
        trainer = make(TrainGuard(quiet=True, fail_on="never"), learning_rate=1e-3)
        trainer.train()
        trainer.save_model("final")
        report = verify("final", run="out", prompt="When?\n")
        assert not kit.codes(report.findings), str(report)
        assert {"shipped-untrained", "shipped-stop-token-lost"} <= set(report.passed)


def test_files_that_were_edited_by_hand():
    runs.lora()
    folder = Path(saved(adapted().merge_and_unload()))
    assert codes(edit(folder / "tokenizer_config.json", model_max_length="2048")) == ["shipped-tokenizer-differs"]
    file = folder / "generation_config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert codes(folder) == codes(edit("final/adapter_config.json", r="2")) == ["shipped-files-damaged"]
