import torch
import transformers as hf

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.kit import chat_rows, facts, ids, sft, tokenizer, trainer
from trainguard import audit

TOK = tokenizer()


def shifted():
    return [{**one, "labels": [*one["labels"][1:], -100]} for one in chat_rows(TOK)]


def shifted_by_hand(fix):
    return chat_rows(TOK) if fix.says("do not shift") else shifted()


def translations():
    return [{"input_ids": ids(TOK, q), "labels": ids(TOK, a + "<|im_end|>")} for q, a, _ in facts()]


def seq2seq(guard, rows, collator=None, **settings):
    model = kit.t5(TOK)
    return trainer(
        guard,
        rows,
        model=model,
        collator=collator or hf.DataCollatorForSeq2Seq(TOK, model),
        cls=hf.Seq2SeqTrainer,
        **settings,
    )


def padded(label):
    rows = chat_rows(TOK)
    fill = {"input_ids": 0, "labels": label, "attention_mask": 0}
    rows = [{**one, "attention_mask": [1] * len(one["labels"])} for one in rows]
    return [{name: values + [fill[name]] * (64 - len(values)) for name, values in one.items()} for one in rows]


def bart_decoder():
    sizes = {
        "d_model": 16,
        "decoder_layers": 1,
        "encoder_layers": 1,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 32,
    }
    return hf.BartForCausalLM(hf.BartConfig(vocab_size=len(TOK), pad_token_id=0, **sizes))


def with_mask(make):
    def collate(rows):
        batch = hf.DataCollatorForSeq2Seq(TOK)(rows)
        size, length = batch["input_ids"].shape
        is_open = make(torch.ones(length, length, dtype=torch.bool)).expand(size, 1, -1, -1)
        return {**batch, "attention_mask": torch.where(is_open, 0.0, torch.finfo(torch.float32).min)}

    return collate


@error("labels-shifted-twice", "do not shift")
def labels_shifted_by_hand(guard, fix):
    return trainer(guard, shifted_by_hand(fix))


@error("labels-shifted-twice")
def labels_shifted_by_hand_in_a_stream(guard, fix):
    return trainer(guard, kit.stream(shifted_by_hand(fix)), max_steps=1)


@healthy(skipped=["labels-shifted-twice", "labels-unrelated"])
def shifted_labels_under_a_loss_that_expects_them(guard):
    class OwnLoss(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return torch.nn.functional.cross_entropy(
                model(inputs["input_ids"]).logits.transpose(1, 2), inputs["labels"]
            )

    return trainer(guard, shifted(), cls=OwnLoss)


@error("labels-never-shifted", "label_smoothing_factor=0", "Renamed")
def label_smoothing_on_an_unknown_class(guard, fix):
    model = kit.llama(TOK, type("Renamed", (hf.LlamaForCausalLM,), {}))
    return trainer(guard, model=model, **fix.settings(label_smoothing_factor=0.1))


@error("labels-never-shifted", "BartForCausalLM")
def decoder_that_expects_shifted_labels(guard, fix):
    rows = fix.dataset("dataset.map", chat_rows(TOK), changes=["labels"])
    assert not fix or list(rows) == shifted()
    return trainer(guard, rows, model=bart_decoder())


@healthy("labels-never-shifted", "labels-shifted-twice")
def decoder_given_shifted_labels(guard):
    return trainer(guard, shifted(), model=bart_decoder())


@healthy("labels-never-shifted")
def label_smoothing_on_a_stock_class(guard):
    return trainer(guard, label_smoothing_factor=0.1)


@error("labels-unrelated", "differ in length")
def source_and_target_given_to_a_causal_model(guard, fix):
    rows = translations()
    if fix.says("concatenate prompt and answer"):
        rows = [kit.row(one["input_ids"], one["labels"]) for one in rows]
    return trainer(guard, rows)


@error("labels-unrelated", "mlm=False")
def masked_lm_collator_on_a_causal_model(guard, fix):
    rows = [{"input_ids": one["input_ids"]} for one in chat_rows(TOK)]
    return trainer(guard, rows, collator=hf.DataCollatorForLanguageModeling(TOK, **fix.settings()))


@healthy("decoder-inputs-equal-labels", "unknown-tokens-trained")
def seq2seq_with_generation_in_eval(guard):
    held_out = [{"input_ids": ids(TOK, q), "labels": ids(TOK, a + "<|im_end|>")} for q, a, _ in facts(4, seed=1)]
    return seq2seq(
        guard,
        translations(),
        held_out=held_out,
        eval_strategy="steps",
        eval_steps=2,
        predict_with_generate=True,
        generation_max_length=4,
    )


@error("decoder-inputs-equal-labels", "remove decoder_input_ids")
def decoder_given_its_targets(guard, fix):
    def collate(rows):
        batch = hf.DataCollatorForSeq2Seq(TOK)(rows)
        if not fix.says("remove decoder_input_ids"):
            batch["decoder_input_ids"] = batch["labels"].clamp(min=0)
        return batch

    return seq2seq(guard, translations(), collate)


@warning("padding-trained", "of the loss is on padding")
def labels_keep_their_padding(guard, fix):
    return trainer(guard, padded(label=-100 if fix.says("set the labels of padding to -100") else 0))


@warning("padding-trained")
def collator_pads_labels_with_the_pad_id(guard, fix):
    faulty = hf.DataCollatorForSeq2Seq(TOK, label_pad_token_id=0, pad_to_multiple_of=32)
    return trainer(guard, collator=fix.value("DataCollatorForSeq2Seq(", faulty, tokenizer=TOK))


@warning("padding-trained")
def seq2seq_labels_keep_their_padding(guard, fix):
    width = 0 if fix.says("tokenize without padding") else 24
    rows = [{**one, "labels": one["labels"] + [0] * (width - len(one["labels"]))} for one in translations()]
    return seq2seq(guard, rows)


@warning("padding-trained", stack="mid")
def rows_padded_before_sft(guard, fix):
    padding = False if fix.says("tokenize without padding") else "max_length"
    texts = [kit.render(TOK, one["messages"]) for one in kit.chats()]
    return sft(guard, [TOK(text, padding=padding, max_length=64) for text in texts])


@healthy("padding-trained", "answer-not-attended")
def rows_padded_with_ignored_labels(guard):
    return trainer(guard, padded(label=-100))


@warning("answer-not-attended", "attention_mask to 1")
def attention_mask_covers_only_the_prompt(guard, fix):
    on_answer = 1 if fix.says("attention_mask to 1 on every real token") else 0
    rows = [
        {**one, "attention_mask": [1 if label < 0 else on_answer for label in one["labels"]]} for one in chat_rows(TOK)
    ]
    return trainer(guard, rows)


@error("model-sees-ahead", "is_decoder=True")
def encoder_with_a_next_token_head(guard, fix):
    return trainer(guard, model=kit.bert(TOK, hf.BertLMHeadModel, **fix.settings()))


@error("model-sees-ahead", "mlm=True")
def masked_lm_that_masks_nothing(guard, fix):
    collator = hf.DataCollatorForLanguageModeling(TOK, **fix.settings(mlm=False))
    return trainer(guard, [TOK(q) for q, _, _ in facts()], model=kit.bert(TOK, hf.BertForMaskedLM), collator=collator)


@healthy("model-sees-ahead")
def encoder_made_a_decoder(guard):
    return trainer(guard, model=kit.bert(TOK, hf.BertLMHeadModel, is_decoder=True))


@error("attention-mask-not-causal", "torch.tril")
def full_4d_mask(guard, fix):
    return trainer(guard, collator=with_mask(torch.tril if fix.says("torch.tril") else lambda square: square))


@healthy("attention-mask-not-causal")
def prefix_that_attends_both_ways(guard):
    return trainer(guard, collator=with_mask(lambda square: square.tril() | (torch.arange(len(square)) < 6)))


@warning("packed-examples-attend", "use_cache=False", stack="mid")
def flattened_with_the_cache_on(guard, fix):
    cache = fix.settings(use_cache=True)
    model, collator = kit.llama(TOK, **cache), hf.DataCollatorWithFlattening()
    return trainer(guard, model=model, collator=collator, **(cache if kit.STACK == "new" else {}))


@warning("packed-examples-attend", "return_position_ids=True", stack="mid")
def flattened_with_no_positions(guard, fix):
    settings = fix.settings(return_position_ids=False)
    collator = hf.DataCollatorWithFlattening(return_position_ids=settings.pop("return_position_ids"))
    return trainer(guard, model=kit.llama(TOK, **settings), collator=collator)


@healthy("packed-examples-attend", stack="mid")
def flattened_with_the_cache_off(guard):
    return trainer(guard, model=kit.llama(TOK, use_cache=False), collator=hf.DataCollatorWithFlattening())


def packed_for_flash_attention(rows_in_a_batch):
    """It is only audited, since a CPU has no such kernels."""
    model = kit.llama(TOK, use_cache=False)
    model.config._attn_implementation_internal = "flash_attention_2"
    ends = [row["input_ids"][-12:] for row in kit.chat_rows(TOK)]
    rows = [
        {"input_ids": first + second, "labels": [-100, *first[1:], -100, *second[1:]], "position_ids": [*range(12)] * 2}
        for first, second in zip(ends[::2], ends[1::2], strict=True)
    ]
    return audit(trainer(None, rows, model=model, collator=hf.default_data_collator, **rows_in_a_batch))


@warning("packed-examples-attend", "per_device_train_batch_size=1", stack="mid")
def two_packed_rows_under_flash_attention(guard, fix):
    return packed_for_flash_attention(fix.settings(per_device_train_batch_size=2))


@healthy("packed-examples-attend", stack="mid")
def one_packed_row_under_flash_attention(guard):
    return packed_for_flash_attention({"per_device_train_batch_size": 1})


@healthy("packed-examples-attend", stack="mid")
def best_fit_packing(guard):
    return sft(guard, kit.chats(48), packing=True, max_length=96)


@healthy("stop-token-truncated", "no-stop-token", stack="mid")
def wrapped_packing(guard):
    return sft(guard, kit.chats(48), packing=True, packing_strategy="wrapped", max_length=20)


@healthy("stop-token-truncated", stack="new")
def split_packing(guard):
    return sft(guard, kit.chats(48), packing=True, packing_strategy="bfd_split", max_length=20)


@healthy("position-overflow", stack="new")
def padding_free_batch_longer_than_the_position_table(guard):
    return sft(
        guard, model=kit.gpt2(TOK, n_positions=64), padding_free=True, max_length=None, per_device_train_batch_size=6
    )


@warning("unknown-tokens-trained", "<|unk|>")
def targets_become_unknown(guard, fix):
    tok = tokenizer()
    model, symbol = kit.t5(tok), tok.unk_token_id
    if fix.says("add tokens and call resize_token_embeddings"):
        tok.add_tokens(["⚓"])
        model.resize_token_embeddings(len(tok))
        symbol = tok.convert_tokens_to_ids("⚓")
    rows = [{**one, "labels": [symbol] * 3 + one["labels"]} for one in translations()]
    return trainer(guard, rows, tok=tok, model=model, cls=hf.Seq2SeqTrainer)


@healthy("token-id-out-of-range", noted=["weights-get-no-gradient"], stack="mid")
def vision_language_batches(guard):
    tok = tokenizer()
    tok.add_tokens(["<image>"], special_tokens=True)
    vision = hf.CLIPVisionConfig(
        image_size=8, patch_size=4, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    config = hf.LlavaConfig(vision_config=vision, text_config=kit.llama_config(tok), image_token_index=len(tok) - 1)

    def collate(rows):
        return {**hf.DataCollatorForSeq2Seq(tok)(rows), "pixel_values": torch.ones(len(rows), 3, 8, 8)}

    rows = [kit.chat_row(tok, "<image>" * 4 + "What is it?", a) for _, a, _ in facts()]
    return trainer(guard, rows, tok=tok, model=hf.LlavaForConditionalGeneration(config), collator=collate)
