import transformers as hf

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.kit import facts, tokenizer, trainer

TOK = tokenizer()


def classify(guard, encode=TOK, label=lambda index, tokens: index % 2, collator=None, head=None):
    encoded = [encode(q) for q, _, _ in facts()]
    rows = [{**one, "labels": label(index, one["input_ids"])} for index, one in enumerate(encoded)]
    model = kit.bert(TOK, head or hf.BertForSequenceClassification)
    return trainer(guard, rows, model=model, collator=collator or hf.DataCollatorWithPadding(TOK))


def padded(text):
    return TOK(text, padding="max_length", max_length=32)


@error("tensor-rank-wrong", "[2, 1, 32]", "return_tensors")
def each_row_keeps_a_batch_axis(guard, fix):
    encode = padded if fix.says("leave out return_tensors") else lambda text: padded([text])
    return classify(guard, encode, collator=hf.default_data_collator)


@error("rows-nested", "return_tensors")
def nested_rows_cannot_be_padded(guard, fix):
    return classify(guard, TOK if fix.says("leave out return_tensors") else lambda text: TOK([text]))


@healthy("tensor-rank-wrong", "rows-nested")
def multiple_choice_has_three_axes(guard):
    def encode(text):
        return padded([text, text.upper()[:12]])

    return classify(guard, encode, collator=hf.default_data_collator, head=hf.BertForMultipleChoice)


@error("labels-do-not-suit-head", "DataCollatorForLanguageModeling is for pretraining")
def masked_lm_collator_on_a_classifier(guard, fix):
    if fix:
        return classify(
            guard,
            collator=fix.run(
                "DataCollatorWithPadding(", tokenizer=TOK, DataCollatorWithPadding=hf.DataCollatorWithPadding
            ),
        )
    return classify(guard, collator=hf.DataCollatorForLanguageModeling(TOK))


@error("labels-do-not-suit-head", "a label for each token")
def tags_for_a_classifier_of_rows(guard, fix):
    head = hf.BertForTokenClassification if fix.says("AutoModelForTokenClassification") else None
    collator = hf.DataCollatorForTokenClassification(TOK)
    return classify(guard, label=lambda index, tokens: [token % 2 for token in tokens], collator=collator, head=head)


@error("labels-do-not-suit-head", "one label for each row")
def class_labels_for_a_tagger(guard, fix):
    return classify(
        guard, head=None if fix.says("AutoModelForSequenceClassification") else hf.BertForTokenClassification
    )


@healthy("labels-do-not-suit-head")
def as_many_labels_a_row_as_tokens(guard):
    rows = [
        {**padded(q), "labels": [float(at == index) for at in range(32)]} for index, (q, _, _) in enumerate(facts())
    ]
    return trainer(guard, rows, model=kit.bert(TOK, num_labels=32), collator=hf.default_data_collator)


def translate(guard, collator):
    rows = [
        {**padded(q), "labels": TOK(f"{at % 8} days<|im_end|>")["input_ids"]} for at, (q, _, _) in enumerate(facts())
    ]
    return trainer(guard, rows, model=kit.t5(TOK), collator=collator)


@warning("collator-replaces-targets", "copy its input")
def causal_collator_on_an_encoder_decoder(guard, fix):
    is_mended = fix.says("DataCollatorForSeq2Seq(tokenizer)")
    return translate(
        guard, hf.DataCollatorForSeq2Seq(TOK) if is_mended else hf.DataCollatorForLanguageModeling(TOK, mlm=False)
    )


@error("tensor-rank-wrong", "labels has the shape [2, 1, 4]")
def target_texts_keep_a_batch_axis(guard, fix):
    wrap = list if fix.says("take [0]") else lambda tokens: [tokens]
    rows = [{**padded(q), "labels": wrap([10 + at, 40, 50, TOK.eos_token_id])} for at, (q, _, _) in enumerate(facts())]
    return trainer(guard, rows, model=kit.t5(TOK), collator=hf.default_data_collator)


@healthy("collator-replaces-targets")
def encoder_decoder_with_its_own_collator(guard):
    return translate(guard, hf.DataCollatorForSeq2Seq(TOK))


@error("labels-missing", "add a labels column")
def the_text_is_not_offered_as_the_labels(guard, fix):
    label = {"labels": 0} if fix.says("add a labels column") else {}
    rows = [{**TOK(q), "text": q, **dict.fromkeys(label, at % 2)} for at, (q, _, _) in enumerate(facts())]
    return trainer(guard, rows, model=kit.bert(TOK), collator=hf.DataCollatorWithPadding(TOK))
