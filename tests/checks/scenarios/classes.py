import torch
import transformers as hf

from tests import kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.kit import facts, ids, tokenizer, trainer

TOK = tokenizer()


def classify(guard, label, wrap=list, collator=None, **config):
    rows = [{**TOK(q), "label": label(index)} for index, (q, _, _) in enumerate(facts())]
    return trainer(
        guard, wrap(rows), model=kit.bert(TOK, **config), collator=collator or hf.DataCollatorWithPadding(TOK)
    )


def tag(guard, tags):
    tokens = [ids(TOK, f"<|bos|>{q}<|im_end|>") for q, _, _ in facts()]
    model, collator = (
        kit.bert(TOK, hf.BertForTokenClassification, num_labels=3),
        hf.DataCollatorForTokenClassification(TOK),
    )
    return trainer(
        guard, [{"input_ids": one, "labels": tags(len(one))} for one in tokens], model=model, collator=collator
    )


@error("class-out-of-range", "num_labels=4", "row 3")
def more_classes_than_outputs(guard, fix):
    return classify(guard, lambda index: index % 4, **fix.settings())


@error("class-out-of-range", "subtract 1")
def classes_counted_from_one(guard, fix):
    first = 0 if fix.says("subtract 1") else 1
    return classify(guard, lambda index: first + index % 3, num_labels=3)


@error("class-out-of-range", "step 1")
def class_out_of_range_in_a_stream(guard):
    return classify(guard, lambda index: 5 * index, kit.stream)


@healthy("class-out-of-range", "single-class")
def one_rare_class_and_unlabelled_rows(guard):
    return classify(guard, lambda index: {3: 1, 7: -100}.get(index, 0))


@error("label-type-mismatch", "cast the labels to integers")
def classes_as_floats(guard):
    return classify(guard, lambda index: float(index % 2))


@error("label-type-mismatch", "cast the labels to float")
def multi_label_as_integers(guard):
    return classify(guard, lambda index: [index % 2, 1, 0], num_labels=3, problem_type="multi_label_classification")


@info("label-type-mismatch", "set num_labels=5")
def regression_on_integers(guard):
    return classify(guard, lambda index: index % 5, num_labels=1)


@healthy("label-type-mismatch", "class-out-of-range", "targets-not-finite")
def regression(guard):
    return classify(guard, lambda index: index / 4 - 2.0, num_labels=1)


@healthy("label-type-mismatch")
def multi_label(guard):
    return classify(guard, lambda index: [float(index % 2), 1.0, 0.0], num_labels=3)


@error("labels-are-strings", "class_encode_column")
def class_names_as_labels(guard):
    return classify(guard, lambda index: ["late", "early"][index % 2])


@error("labels-are-strings")
def tag_names_as_labels(guard):
    return tag(guard, lambda length: ["O"] * length)


@healthy("labels-are-strings")
def collator_numbers_the_class_names(guard):
    def collate(rows):
        return hf.DataCollatorWithPadding(TOK)([{**one, "label": int(one["label"] == "late")} for one in rows])

    return classify(guard, lambda index: ["late", "early"][index % 2], collator=collate)


@error("targets-not-finite", "row 19")
def one_nan_score(guard):
    return classify(guard, lambda index: torch.nan if index == 19 else index / 4, num_labels=1)


@error("targets-not-finite", "row 10")
def one_missing_class(guard):
    return classify(guard, lambda index: None if index == 10 else index % 2)


@error("single-class", "all 24 labels are 1")
def one_class(guard):
    return classify(guard, lambda index: 1)


@warning("tags-not-aligned", "word_ids()")
def one_tag_for_each_word(guard):
    return tag(guard, lambda length: [0, 1, 2, 0, 0])


@error("label-out-of-range", "num_labels=5")
def tag_past_num_labels(guard):
    return tag(guard, lambda length: [-100, 4, *[0] * (length - 3), -100])


@error("single-tag", "every tag is 0")
def one_tag(guard):
    return tag(guard, lambda length: [-100, *[0] * (length - 2), -100])


@healthy("tags-not-aligned", "single-tag")
def tags_on_first_subwords(guard):
    return tag(guard, lambda length: [-100, 1, -100, *[0] * (length - 4), -100])


@healthy("no-model-inputs", "single-class")
def images_with_no_tokenizer(guard):
    config = hf.ViTConfig(
        image_size=8, patch_size=4, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    rows = [{"pixel_values": torch.full((3, 8, 8), index / 8), "labels": index % 2} for index in range(12)]
    return hf.Trainer(hf.ViTForImageClassification(config), kit.arguments(), train_dataset=rows, callbacks=[guard])


def choose(guard, label):
    def collate(rows):
        ids = torch.tensor([one["input_ids"] for one in rows])
        return {"input_ids": ids, "labels": torch.tensor([one["label"] for one in rows])}

    rows = [
        {"input_ids": [[9, 10 + index, choice] for choice in (7, 8, 9)], "label": label(index)} for index in range(12)
    ]
    return trainer(guard, rows, model=kit.bert(TOK, hf.BertForMultipleChoice), collator=collate)


@error("class-out-of-range", "subtract 1", "before step 1")
def choices_counted_from_one(guard):
    return choose(guard, lambda index: 1 + index % 3)


@healthy("class-out-of-range", "label-type-mismatch")
def three_choices(guard):
    return choose(guard, lambda index: index % 3)
