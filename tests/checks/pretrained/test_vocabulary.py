import torch
import transformers as hf
from peft import PromptTuningConfig, get_peft_model

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.kit import FILLER, chat_row, chat_rows, facts, tokenizer, trainer

TOK = tokenizer()
SIZE = len(TOK)


def one_long_row(length):
    rows = chat_rows(TOK)
    rows[17] = {name: values[-length:] for name, values in chat_row(TOK, FILLER, "Yes, it docks.").items()}
    return rows


def truncated(fix, rows):
    limit = fix.settings(max_length=None)["max_length"]
    return [{name: values[:limit] for name, values in one.items()} for one in rows]


def resized(fix, model):
    if fix:
        fix.run("model.resize_token_embeddings(", model=model)
    return model


def model_of_another_tokenizer(fix, vocab_size):
    """The kit has one tokenizer, so it is the model that is made to match."""
    return kit.llama(TOK, vocab_size=SIZE if fix.says("from the same checkpoint") else vocab_size)


def with_new_token(guard, adapter, build=trainer, **config):
    tok = tokenizer()
    model = kit.llama(tok, **config)
    tok.add_tokens(["<eta>"], special_tokens=True)
    model.resize_token_embeddings(len(tok))
    return build(
        guard, [chat_row(tok, q, "<eta>" + a) for q, a, _ in facts()], tok=tok, model=get_peft_model(model, adapter)
    )


@error("token-id-out-of-range", f"resize_token_embeddings({SIZE + 1})", "row 21", "before step 1")
def added_token_in_one_late_row(guard, fix):
    tok, rows = tokenizer(), chat_rows(TOK)
    tok.add_tokens(["<eta>"])
    rows[21] = chat_row(tok, "When?", "<eta>")
    return trainer(guard, rows, tok=tok, model=resized(fix, kit.llama(TOK)))


@error("token-id-out-of-range", "the pad token", "before step 1")
def added_token_used_only_by_the_collator(guard, fix):
    tok = tokenizer()
    tok.add_special_tokens({"pad_token": "[PAD]"})
    return trainer(guard, tok=tok, model=resized(fix, kit.llama(TOK)))


@error("token-id-out-of-range", "another model's")
def tokenizer_of_a_larger_model(guard, fix):
    return trainer(guard, model=model_of_another_tokenizer(fix, 300))


@error("token-id-out-of-range", "a batch of step 3")
def bad_id_late_in_a_stream(guard, fix):
    rows = chat_rows(TOK)
    if not fix.says("tokenize the data again"):
        rows[5]["input_ids"][1] = SIZE + 7
    return trainer(guard, kit.stream(rows), max_steps=6)


@error("token-id-out-of-range", "eval_dataset")
def bad_id_in_a_streamed_eval_set(guard, fix):
    rows = chat_rows(TOK, 4, seed=1)
    rows[2]["input_ids"][1] = TOK.pad_token_id if fix.says("pad input_ids with the pad token") else -100
    return trainer(guard, held_out=kit.stream(rows), eval_strategy="steps", eval_steps=1)


@healthy("token-id-out-of-range", "label-out-of-range", "tokenizer-mismatch")
def table_padded_past_the_tokenizer(guard):
    return trainer(guard, model=kit.llama(TOK, vocab_size=SIZE + 128))


@error("label-out-of-range", f"label {SIZE + 3}")
def seq2seq_label_past_the_head(guard, fix):
    foreign = [] if fix.says("tokenize the data again") else [SIZE + 3]
    rows = [{"input_ids": kit.ids(TOK, q), "labels": [*kit.ids(TOK, a), *foreign, 2]} for q, a, _ in facts()]
    return trainer(guard, rows, model=kit.t5(TOK), cls=hf.Seq2SeqTrainer)


@warning("tokenizer-mismatch", "4,000 rows")
def tokenizer_of_a_smaller_model(guard, fix):
    return trainer(guard, model=model_of_another_tokenizer(fix, 4000))


@error("position-overflow", "max_length=64", "row 17")
def one_token_past_the_position_table(guard, fix):
    return trainer(guard, truncated(fix, one_long_row(65)), model=kit.gpt2(TOK, n_positions=64))


@error("position-overflow", "max_length=64")
def roberta_reserves_two_positions(guard, fix):
    config = hf.RobertaConfig(
        vocab_size=SIZE,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=66,
        is_decoder=True,
    )
    return trainer(guard, truncated(fix, one_long_row(65)), model=hf.RobertaForCausalLM(config))


@error("position-overflow", "max_length=60", "4 virtual tokens")
def virtual_tokens_take_positions(guard, fix):
    model = get_peft_model(
        kit.gpt2(TOK, n_positions=64), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    )
    return trainer(guard, truncated(fix, one_long_row(62)), model=model)


@healthy("position-overflow")
def row_that_just_fills_the_position_table(guard):
    return trainer(guard, one_long_row(64), model=kit.gpt2(TOK, n_positions=64), per_device_train_batch_size=24)


@healthy()
def scaled_rope_past_its_nominal_length(guard):
    scaling = {"rope_scaling": {"type": "linear", "factor": 4.0}}
    return trainer(guard, one_long_row(64), model=kit.llama(TOK, max_position_embeddings=16, **scaling))


@healthy("nothing-trainable", "weights-get-no-gradient")
def prompt_tuning(guard):
    return trainer(
        guard, model=get_peft_model(kit.llama(TOK), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    )


@warning("untrained-tokens-frozen", "<eta>", "modules_to_save", stack="mid")
def new_token_under_lora(guard, fix):
    return with_new_token(guard, kit.lora(**fix.settings()))


@warning("untrained-tokens-frozen", "<eta>", stack="mid")
def new_token_under_lora_in_sft_with_a_tied_head(guard, fix):
    return with_new_token(guard, kit.lora(**fix.settings()), kit.sft, tie_word_embeddings=True)


@warning("untrained-tokens-frozen", "<|im_start|>", "zero")
def base_models_blank_chat_token_under_lora(guard, fix):
    model = kit.llama(TOK)
    model.get_input_embeddings().weight.data[1] = 0
    return trainer(guard, model=get_peft_model(model, kit.lora(**fix.settings())))


@healthy("untrained-tokens-frozen")
def new_token_with_the_table_trained(guard):
    return with_new_token(guard, kit.lora(modules_to_save=["embed_tokens", "lm_head"]))


@healthy("untrained-tokens-frozen", stack="mid")
def new_token_trained_by_index(guard):
    return with_new_token(guard, kit.lora(trainable_token_indices=[SIZE]))


@healthy("untrained-tokens-frozen")
def new_pad_token_in_rows_that_were_padded_beforehand(guard):
    tok = tokenizer()
    model = kit.llama(tok)
    tok.add_special_tokens({"pad_token": "<fill>"})
    model.resize_token_embeddings(len(tok))
    rows = [
        {name: (one[name] + [fill] * 64)[:64] for name, fill in (("input_ids", tok.pad_token_id), ("labels", -100))}
        for one in chat_rows(tok)
    ]
    return trainer(guard, rows, tok=tok, model=get_peft_model(model, kit.lora()), collator=hf.default_data_collator)


def speech(guard, longest):
    sizes = {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    ids = {"pad_token_id": 0, "eos_token_id": 2, "bos_token_id": 3, "decoder_start_token_id": 3}
    config = hf.WhisperConfig(
        vocab_size=SIZE, d_model=16, num_mel_bins=4, max_source_positions=4, max_target_positions=16, **sizes, **ids
    )

    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(one["labels"]) for one in rows], True, -100)
        return {"input_features": torch.tensor([one["input_features"] for one in rows]), "labels": labels}

    rows = [
        {
            "input_features": [[index / 9] * 8] * 4,
            "labels": [*range(20, 19 + (longest if index == 9 else 3 + index % 2)), 2],
        }
        for index in range(12)
    ]
    return trainer(
        guard, rows, model=hf.WhisperForConditionalGeneration(config), collator=collate, cls=hf.Seq2SeqTrainer
    )


@error("position-overflow", "17 labels", "row 9")
def transcript_past_the_decoders_positions(guard, fix):
    return speech(guard, fix.settings(max_length=17)["max_length"])


@healthy("position-overflow")
def transcripts_that_fit(guard):
    return speech(guard, 16)


@error("token-id-out-of-range", stack="mid")
def bad_id_under_an_adapter_with_trainable_tokens(guard, fix):
    model = get_peft_model(kit.llama(TOK), kit.lora(trainable_token_indices=[7]))
    first = 9 if fix.says("tokenize the data again") else 9999
    return trainer(guard, [*chat_rows(TOK), kit.row([first], [7])], model=model)
