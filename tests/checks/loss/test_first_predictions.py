"""Models that have learned something, and meet data that they read rightly or wrongly."""

from functools import cache

import torch
import transformers as hf
from datasets import ClassLabel

from tests import kit
from tests.checks.pretrained.test_checkpoints import other_tokenizer
from tests.checks.scenarios import healthy, warning
from tests.kit import facts, tokenizer

TOK = tokenizer()
LARGE_STEP = {"per_device_train_batch_size": 16, "learning_rate": 1e-5}


def fit(model, batch, steps, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model.state_dict()


def loaded(model, weights):
    model.load_state_dict(weights)
    model.save_pretrained("checkpoint")
    return type(model).from_pretrained("checkpoint")


@cache
def _language_weights():
    rows = [{**row, "labels": row["input_ids"]} for row in kit.chat_rows(TOK, 48, seed=5)]
    return fit(kit.llama(TOK), hf.DataCollatorForSeq2Seq(TOK)(rows), steps=60, rate=2e-2)


def pretrained_language_model():
    return loaded(kit.llama(TOK), _language_weights())


def reviews(label=lambda is_good: is_good, n=64, seed=0):
    return [
        {**TOK(f"{right if index % 2 else wrong} {question[15:20]}"), "label": label(index % 2)}
        for index, (question, right, wrong) in enumerate(facts(n, seed))
    ]


def _classifier():
    return kit.bert(TOK, id2label={0: "never", 1: "soon"}, label2id={"never": 0, "soon": 1}, initializer_range=0.2)


@cache
def _classifier_weights():
    return fit(_classifier(), hf.DataCollatorWithPadding(TOK)(reviews(seed=5)), steps=30, rate=1e-2)


def classify(guard, rows, model=None, **settings):
    model = model or loaded(_classifier(), _classifier_weights())
    return kit.trainer(guard, rows, model=model, collator=hf.DataCollatorWithPadding(TOK), **{**LARGE_STEP, **settings})


def renumbered(rows):
    """As another tokenizer would number the ordinary tokens."""
    return [
        {
            name: [6 + value * 7 % (len(TOK) - 7) if value > 5 else value for value in values]
            for name, values in row.items()
        }
        for row in rows
    ]


def tokenized(fix):
    rows = kit.chat_rows(TOK)
    return rows if fix.says("tokenize the data again with the checkpoint's own tokenizer") else renumbered(rows)


@warning("model-misreads-input", "another tokenizer")
def ids_of_another_tokenizer(guard, fix):
    return kit.trainer(guard, tokenized(fix), model=pretrained_language_model(), **LARGE_STEP)


@warning("model-misreads-input", "another tokenizer", stack="new")
def ids_of_another_tokenizer_under_a_fused_head(guard, fix):
    return kit.sft(guard, tokenized(fix), model=pretrained_language_model(), **LARGE_STEP)


@healthy("model-misreads-input")
def ids_that_the_model_knows(guard):
    return kit.trainer(guard, model=pretrained_language_model(), **LARGE_STEP)


@healthy("model-misreads-input")
def saved_weights_that_have_hardly_learned(guard):
    model = kit.llama(TOK)
    weights = fit(model, hf.DataCollatorForSeq2Seq(TOK)(kit.chat_rows(TOK)), steps=1, rate=1e-4)
    return kit.trainer(guard, model=loaded(model, weights), **LARGE_STEP)


@healthy()
def saved_random_weights_that_are_sure_of_themselves(guard):
    model = kit.llama(TOK, initializer_range=1.0)
    return kit.trainer(guard, model=loaded(model, model.state_dict()), **LARGE_STEP)


@warning("classes-in-another-order", "label2id")
def labels_numbered_the_other_way(guard, fix):
    model = loaded(_classifier(), _classifier_weights())
    rows = kit.table(reviews(lambda is_good: 1 - is_good)).cast_column("label", ClassLabel(names=["soon", "never"]))
    rows = fix.dataset("dataset.align_labels_with_mapping(", rows, changes=["label"], model=model)
    return classify(guard, rows, model)


@healthy("classes-in-another-order")
def labels_numbered_as_the_checkpoint_does(guard):
    return classify(guard, reviews())


@healthy("classes-in-another-order")
def trained_head_on_another_task(guard):
    return classify(guard, [{**row, "label": index // 2 % 2} for index, row in enumerate(reviews())])


def masked_by(guard, mask_of):
    def collate(rows):
        batch = hf.DataCollatorWithPadding(TOK)(rows)
        return {**batch, "attention_mask": mask_of(batch["attention_mask"])}

    return kit.trainer(guard, reviews(), model=_classifier(), collator=collate, **LARGE_STEP)


@warning("attention-mask-inverted", "1 on real tokens")
def mask_marks_the_padding(guard, fix):
    return masked_by(guard, lambda mask: mask if fix.says("1 on real tokens and 0 on padding") else 1 - mask)


@healthy("attention-mask-inverted")
def mask_hides_half_of_the_text_as_noise(guard):
    return masked_by(guard, lambda mask: mask * (torch.arange(mask.shape[1]) % 2 == 0))


@healthy()
def loss_on_hidden_states_leaves_the_head_unused(guard):
    class Matching(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(inputs["input_ids"], output_hidden_states=True).hidden_states[-1].var(dim=0).mean()

    rows = renumbered(kit.chat_rows(TOK))
    return kit.trainer(guard, rows, model=pretrained_language_model(), cls=Matching, **LARGE_STEP)


@healthy("token-embeddings-not-loaded")
def new_embeddings_for_a_new_tokenizer_have_yet_to_be_learned(guard):
    TOK.save_pretrained("checkpoint")
    tok, model = other_tokenizer(), pretrained_language_model()
    model.get_input_embeddings().weight.data.normal_(std=0.3)
    return kit.trainer(guard, tok=tok, model=model, **LARGE_STEP)
