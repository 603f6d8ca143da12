"""Runs of the real sentence-transformers. `tests/run sentence_transformers` installs it."""

import pytest

pytest.importorskip("sentence_transformers")

import sentence_transformers as st
import torch
import transformers as hf
from datasets import Dataset, DatasetDict
from sentence_transformers import cross_encoder
from sentence_transformers.cross_encoder import losses as cross_losses
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

from tests import kit
from tests.frameworks.scenarios import assert_healthy, fault
from trainguard import TrainGuard

QUESTIONS = [question for question, _, _ in kit.facts(32)]
ANSWERS = [f"{right} Berth {number}." for number, (_, right, _) in enumerate(kit.facts(32))]
WRONG = [f"{wrong} Pier {number}." for number, (_, _, wrong) in enumerate(kit.facts(32))]
SCORES = [number % 6 / 5 for number in range(32)]
MATCHES = [number % 2 for number in range(32)]
THREE_CLASSES = [number % 3 for number in range(32)]


def columns(**cells):
    return Dataset.from_dict(cells)


def pairs(**others):
    return columns(**{"anchor": QUESTIONS, "positive": ANSWERS, **others})


def all_pairs():
    """Of two texts from each of two classes."""
    chosen = [(first, second) for first in range(4) for second in range(first, 4)]
    return Dataset.from_list(
        [{"a": QUESTIONS[i], "b": QUESTIONS[j], "label": float(i % 2 == j % 2)} for i, j in chosen]
    )


def saved_bert(cls=hf.BertModel, folder="model", **config):
    tok = kit.tokenizer(chat_template=None)
    tok.save_pretrained(folder)
    kit.bert(tok, cls, **config).save_pretrained(folder)
    return folder


def encoder(**config):
    return st.SentenceTransformer(saved_bert(**config), device="cpu")


def embedding(guard, data, loss=losses.MultipleNegativesRankingLoss, model=None, extra=None, **settings):
    model = model or encoder()
    settings = {"per_device_train_batch_size": 8, "max_steps": 3, "learning_rate": 1e-4, **settings}
    args = kit.arguments(st.SentenceTransformerTrainingArguments, **settings)
    loss = {name: one(model) for name, one in loss.items()} if isinstance(loss, dict) else loss(model)
    return st.SentenceTransformerTrainer(
        model, args, data, loss=loss, callbacks=[guard] if guard else [], **(extra or {})
    )


def reranker(guard, data, loss=cross_losses.BinaryCrossEntropyLoss, classes=1):
    model = st.CrossEncoder(saved_bert(hf.BertForSequenceClassification, num_labels=classes), device="cpu")
    args = kit.arguments(cross_encoder.CrossEncoderTrainingArguments, per_device_train_batch_size=8)
    return cross_encoder.CrossEncoderTrainer(model, args, data, loss=loss(model), callbacks=[guard] if guard else [])


def cached(model):
    return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3)


def matryoshka(inner):
    return lambda model: losses.MatryoshkaLoss(model, inner(model), [16, 8])


def softmax(model):
    return losses.SoftmaxLoss(model, 16, num_labels=3)


def evaluated(guard):
    evaluator = EmbeddingSimilarityEvaluator(QUESTIONS, ANSWERS, SCORES, name="dev")
    extra = {"evaluator": evaluator, "eval_dataset": columns(anchor=ANSWERS[:8], positive=WRONG[:8])}
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "dev_spearman_cosine"}
    return embedding(guard, pairs(), extra=extra, **every_step, **best)


def several_datasets(guard):
    data = DatasetDict(ranked=pairs(), scored=pairs(score=SCORES))
    return embedding(guard, data, {"ranked": losses.MultipleNegativesRankingLoss, "scored": losses.CoSENTLoss})


def static(guard):
    torch.manual_seed(0)
    table = modules.StaticEmbedding(kit.tokenizer().backend_tokenizer, embedding_dim=16)
    return embedding(guard, pairs(), model=st.SentenceTransformer(modules=[table], device="cpu"))


def two_encoders(guard):
    """The documents are longer than the positions of the queries' encoder."""
    query = [modules.Transformer(saved_bert(folder="query", max_position_embeddings=24)), modules.Pooling(16)]
    router = modules.Router.for_query_document(query, [modules.Transformer(saved_bert()), modules.Pooling(16)])
    data = pairs(positive=[answer + kit.FILLER for answer in ANSWERS])
    model = st.SentenceTransformer(modules=[router], device="cpu")
    return embedding(guard, data, model=model, router_mapping={"anchor": "query", "positive": "document"})


def with_adapter(guard):
    model = encoder()
    model.add_adapter(kit.lora(task_type="FEATURE_EXTRACTION", target_modules=["query", "value"]))
    return embedding(guard, pairs(), model=model, save_strategy="steps", save_steps=2)


def on(data, loss, **settings):
    return lambda guard: embedding(guard, data(), loss, **settings)


RANKING = losses.MultipleNegativesRankingLoss
HEALTHY = {
    "pairs": (on(pairs, RANKING), "texts-identical", "in-batch-duplicates", "token-id-out-of-range"),
    "evaluated and saved": (evaluated, "text-columns-misread", "nothing-to-contrast"),
    "hard negatives one row a batch": (
        on(lambda: pairs(negative=WRONG), RANKING, per_device_train_batch_size=1),
        "texts-identical",
    ),
    "matches that are all labeled 1": (on(lambda: pairs(label=[1] * 32), RANKING), "mismatches-trained-as-matches"),
    "cached": (on(pairs, cached, gradient_accumulation_steps=2), "in-batch-duplicates"),
    "cached matryoshka": (on(pairs, matryoshka(cached)), "in-batch-duplicates"),
    "matryoshka cosine": (on(lambda: pairs(score=SCORES), matryoshka(losses.CosineSimilarityLoss)), "single-class"),
    "adaptive layers": (on(pairs, lambda model: losses.AdaptiveLayerLoss(model, RANKING(model))), "texts-identical"),
    "guided": (on(lambda: pairs(positive=ANSWERS[:4] * 8), lambda model: losses.GISTEmbedLoss(model, encoder())),),
    "cosine": (
        on(lambda: pairs(score=[2 * one - 1 for one in SCORES]), losses.CosineSimilarityLoss),
        "scores-out-of-range",
    ),
    "ranked scores from 0 to 5": (on(lambda: pairs(score=[5 * one for one in SCORES]), losses.CoSENTLoss),),
    "contrastive": (on(lambda: pairs(label=MATCHES), losses.OnlineContrastiveLoss), "scores-out-of-range"),
    "triplets": (on(lambda: pairs(negative=WRONG), losses.TripletLoss), "texts-identical"),
    "a margin that is met from step 1": (
        on(lambda: pairs(negative=WRONG), lambda model: losses.TripletLoss(model, triplet_margin=-9)),
    ),
    "softmax": (on(lambda: pairs(label=THREE_CLASSES), softmax), "class-out-of-range"),
    "groups": (
        on(lambda: columns(text=QUESTIONS, label=MATCHES), losses.BatchAllTripletLoss, batch_sampler="group_by_label"),
        "nothing-to-contrast",
    ),
    "distilled": (on(lambda: columns(text=QUESTIONS, label=[[one] * 16 for one in SCORES]), losses.MSELoss),),
    "margins": (on(lambda: pairs(negative=WRONG, label=[9 * one for one in SCORES]), losses.MarginMSELoss),),
    "simcse": (on(lambda: columns(sentence1=QUESTIONS, sentence2=QUESTIONS), RANKING),),
    "simcse with lettered columns": (on(lambda: columns(a=QUESTIONS, b=QUESTIONS), RANKING),),
    "simcse with the roles' names": (on(lambda: pairs(positive=QUESTIONS), RANKING),),
    "simcse beside a classifier's labels": (
        on(lambda: columns(a=QUESTIONS, b=QUESTIONS, label=MATCHES), RANKING),
        "mismatches-trained-as-matches",
    ),
    "every pair of a few texts, each with itself too": (on(all_pairs, losses.CosineSimilarityLoss),),
    "one text under two prompts": (
        on(lambda: pairs(positive=QUESTIONS), RANKING, prompts={"anchor": "query: ", "positive": "passage: "}),
        "texts-identical",
    ),
    "stream": (on(lambda: pairs().to_iterable_dataset(), RANKING), "token-id-out-of-range"),
    "several datasets": (several_datasets, "in-batch-duplicates", "targets-not-finite"),
    "a transform for many epochs": (
        on(lambda: pairs().with_transform(dict), RANKING, per_device_train_batch_size=32, max_steps=9),
    ),
    "two encoders": (two_encoders, "texts-identical"),
    "static": (static, "texts-identical"),
    "adapter": (with_adapter, "texts-identical"),
    "reranker": (lambda guard: reranker(guard, pairs(label=MATCHES)), "scores-out-of-range"),
    "reranker ranking": (lambda guard: reranker(guard, pairs(), cross_losses.MultipleNegativesRankingLoss),),
    "reranker lists": (
        lambda guard: reranker(
            guard,
            columns(query=QUESTIONS, docs=list(zip(ANSWERS, WRONG, strict=True)), labels=[[1, 0]] * 32),
            cross_losses.LambdaLoss,
        ),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_run_is_quiet_and_unchanged(name):
    build, *near_misses = HEALTHY[name]
    ends = []

    def run(guard):
        hf.set_seed(0)
        trainer = build(guard)
        trainer.train()
        ends.append(kit.weights(trainer.model))

    assert_healthy(run, *near_misses)
    run(None)
    assert kit.same_weights(*ends)


def test_an_unknown_loss_leaves_its_checks_listed_as_skipped():
    class OwnLoss(losses.CosineSimilarityLoss):
        def forward(self, features, labels):
            return super().forward(features, labels / 5)

    guard = TrainGuard()
    embedding(guard, pairs(score=[5 * one for one in SCORES]), OwnLoss).train()
    assert not kit.codes(guard.report.findings)
    assert "scores-out-of-range" in [entry.code for entry in guard.report.skipped]


def mended(fix, start, dataset):
    return fix.run(start, dataset=dataset) if fix else dataset


@fault("error", "text-columns-misread", "needs a label")
def test_score_under_another_name(guard, fix):
    return embedding(guard, mended(fix, "dataset.rename_column", pairs(similarity=SCORES)), losses.CoSENTLoss)


@fault("error", "text-columns-misread", '"row" would be encoded as text')
def test_row_numbers_left_in(guard, fix):
    return embedding(guard, mended(fix, "dataset.remove_columns", pairs(row=list(range(32)))))


@fault("warning", "text-columns-misread", '"query_id" would be encoded as text')
def test_ids_in_the_place_of_the_anchor(guard, fix):
    data = columns(query_id=[f"q{number}" for number in range(32)], query=QUESTIONS, answer=ANSWERS)
    return embedding(guard, mended(fix, "dataset.remove_columns", data))


@fault("warning", "text-columns-misread", '"negative" is trained as a match')
def test_columns_in_alphabetical_order(guard, fix):
    data = columns(anchor=QUESTIONS, negative=WRONG, positive=ANSWERS)
    return embedding(guard, mended(fix, "dataset.select_columns", data), losses.TripletLoss)


@fault("error", "text-columns-misread", "the loss needs 3")
def test_pairs_under_a_triplet_loss(guard, fix):
    return embedding(guard, pairs(negative=WRONG) if fix.says("add the missing") else pairs(), losses.TripletLoss)


@fault("error", "texts-identical", '"positive" and "negative"')
def test_negative_that_is_the_positive(guard, fix):
    return embedding(guard, pairs(negative=WRONG if fix.says("check the mapping") else ANSWERS), losses.TripletLoss)


@fault("warning", "texts-identical", '"query" and "answer"', "SimCSE")
def test_query_that_is_its_own_answer(guard, fix):
    return embedding(guard, columns(query=QUESTIONS, answer=ANSWERS if fix.says("check the mapping") else QUESTIONS))


@fault("warning", "texts-identical", "16 of 32 rows")
def test_every_match_is_a_copy(guard, fix):
    matches = ANSWERS if fix.says("check the mapping") else QUESTIONS
    seconds = [(matches if is_match else WRONG)[number] for number, is_match in enumerate(MATCHES)]
    return embedding(guard, pairs(positive=seconds, label=MATCHES), losses.ContrastiveLoss)


@fault("warning", "texts-identical", "holds the same text")
def test_name_of_the_source_trained_as_a_negative(guard, fix):
    return embedding(guard, pairs() if fix.says("remove the column") else pairs(source=["harbour log"] * 32))


@fault("warning", "in-batch-duplicates", "8 different texts in 32 rows")
def test_few_answers_for_many_questions(guard, fix):
    return embedding(guard, pairs(positive=ANSWERS[:8] * 4), matryoshka(cached), **fix.settings())


@fault("error", "nothing-to-contrast", "a batch of 1 row")
def test_one_pair_a_batch(guard, fix):
    return embedding(guard, pairs(), **fix.settings(per_device_train_batch_size=1, gradient_accumulation_steps=2))


@fault("error", "nothing-to-contrast", "no two rows")
def test_row_numbers_as_classes(guard, fix):
    labels = MATCHES if fix.says("one label") else list(range(32))
    return embedding(guard, columns(text=QUESTIONS, label=labels), losses.BatchAllTripletLoss)


@fault("error", "scores-out-of-range", "from 0 to 5")
def test_scores_from_0_to_5(guard, fix):
    data = pairs(score=[number % 6 for number in range(32)])
    return embedding(guard, mended(fix, "dataset.map", data), losses.CosineSimilarityLoss)


@fault("error", "scores-out-of-range", 'train_dataset["scored"]', "from -1 to 1")
def test_mismatches_labeled_minus_one_in_one_of_two_datasets(guard, fix):
    scored = mended(fix, "dataset.map", pairs(label=[2 * one - 1 for one in MATCHES]))
    return embedding(
        guard, {"ranked": pairs(), "scored": scored}, {"ranked": RANKING, "scored": losses.ContrastiveLoss}
    )


@fault("error", "scores-out-of-range", "BinaryCrossEntropyLoss")
def test_graded_relevance_in_a_reranker(guard, fix):
    return reranker(guard, mended(fix, "dataset.map", pairs(label=[number % 4 for number in range(32)])))


@fault("error", "scores-out-of-range", "the first 8 rows loaded")
def test_scores_from_0_to_5_in_a_stream(guard, fix):
    data = pairs(score=[float(number % 6) for number in range(32)]).to_iterable_dataset()
    return embedding(guard, mended(fix, "dataset.map", data).cast(data.features), losses.CosineSimilarityLoss)


@fault("warning", "eval-rows-in-train", "all 8 eval rows")
def test_eval_pairs_taken_from_the_train_set(guard, fix):
    data = pairs().select(range(8, 32)) if fix.says("split once") else pairs()
    return embedding(guard, data, extra={"eval_dataset": pairs().select(range(8))})


@fault("warning", "mismatches-trained-as-matches", "16 of 32 pairs")
def test_labeled_pairs_under_a_ranking_loss(guard, fix):
    return embedding(guard, mended(fix, "dataset.filter", pairs(label=MATCHES)))


@fault("error", "class-out-of-range", "from -1 to 2")
def test_unlabeled_pairs_under_softmax(guard, fix):
    return embedding(guard, mended(fix, "dataset.filter", pairs(label=[-1, *THREE_CLASSES[1:]])), softmax)


@fault("error", "class-out-of-range", "num_labels=3")
def test_reranker_with_too_few_classes(guard, fix):
    classes = fix.settings(num_labels=2)["num_labels"]
    return reranker(guard, pairs(label=THREE_CLASSES), cross_losses.CrossEntropyLoss, classes)


@fault("error", "targets-not-finite", "row 31")
def test_one_missing_score(guard, fix):
    scores = SCORES if fix.says("fill in") else [*SCORES[:-1], float("nan")]
    return embedding(guard, pairs(score=scores), losses.CosineSimilarityLoss)


@fault("error", "token-id-out-of-range")
def test_tokens_added_without_a_resize(guard, fix):
    model = encoder()
    model.tokenizer.add_tokens(["Berth"])
    if fix.says("resize_token_embeddings"):
        model.transformers_model.resize_token_embeddings(len(model.tokenizer))
    return embedding(guard, pairs(), model=model)


@fault("error", "position-overflow", "max_seq_length=64")
def test_texts_longer_than_the_position_table(guard, fix):
    model = encoder(max_position_embeddings=64)
    model.max_seq_length = fix.settings(max_seq_length=512)["max_seq_length"]
    return embedding(guard, pairs(positive=[answer + kit.FILLER for answer in ANSWERS]), model=model)
