import random
from functools import partial
from unittest import mock

import torch
import transformers as hf
from trl.trainer import sft_trainer

from tests import kit
from tests.checks.gradient.library import train_with_bug
from tests.checks.scenarios import healthy, info, warning
from tests.kit import chat_rows, facts, tokenizer, trainer
from trainguard import GuardedSFTTrainer

TOK = tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SplitStream(Stream):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers])


class InOrder(hf.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def collated_by(guard, collator):
    return trainer(guard, chat_rows(TOK, 48), collator=collator, per_device_train_batch_size=8)


def labeled(guard, labels, wrap=kit.stream, **settings):
    rows = [
        {**TOK(question), "label": label} for (question, _, _), label in zip(facts(len(labels)), labels, strict=True)
    ]
    settings = {"per_device_train_batch_size": 8, "max_steps": len(labels) // 8, **settings}
    model = kit.bert(TOK, num_labels=max(labels) + 1)
    return trainer(guard, wrap(rows), model=model, collator=hf.DataCollatorWithPadding(TOK), **settings)


def losing_rows(guard, fix, collator):
    return collated_by(guard, (lambda rows: PAD(rows)) if fix.says("build the batch from every row") else collator)


@warning("collator-loses-rows", "at most 4 of 8 rows")
def collator_takes_every_other_row(guard, fix):
    def collate(rows):
        return PAD(rows[::2])

    return losing_rows(guard, fix, collate)


@warning("collator-loses-rows", "at most 1 of 8 rows")
def collator_repeats_its_last_row(guard, fix):
    return losing_rows(guard, fix, lambda rows: PAD([rows[-1] for _ in rows]))


@warning("collator-loses-rows", "at most 1 of 8 rows")
def collator_returns_inside_its_loop(guard, fix):
    def collate(rows):
        for row in rows:
            return PAD([row])
        return None

    return losing_rows(guard, fix, collate)


@warning("collator-loses-rows", "dataset.filter()")
def collator_filters_most_rows(guard, fix):
    def is_kept(row):
        return sum(row["input_ids"]) % 2

    if fix.says("use dataset.filter()"):
        built = collated_by(guard, lambda rows: PAD(rows))
        built.train_dataset = built.train_dataset.filter(is_kept)
        return built
    return collated_by(guard, lambda rows: PAD([row for row in rows if is_kept(row)] or rows))


@healthy("collator-loses-rows")
def collator_filters_a_rare_row(guard):
    bad = chat_rows(TOK, 48)[5]["input_ids"]
    return collated_by(guard, lambda rows: PAD([row for row in rows if row["input_ids"] != bad]))


@healthy("collator-loses-rows", stack="mid")
def own_collator_flattens_its_rows(guard):
    flatten = hf.DataCollatorWithFlattening()
    model = kit.llama(TOK, use_cache=False)
    return trainer(guard, model=model, collator=lambda rows: flatten(rows), per_device_train_batch_size=4)


@healthy("collator-loses-rows")
def own_collator_meets_duplicate_rows(guard):
    rows = [row for row in chat_rows(TOK, 24) for _ in range(2)]
    return trainer(guard, rows, collator=lambda rows: PAD(rows), per_device_train_batch_size=4)


@warning("workers-repeat-rows", "dataloader_num_workers=1")
def workers_each_read_the_whole_stream(guard, fix):
    return trainer(guard, Stream(chat_rows(TOK)), max_steps=8, **fix.settings(dataloader_num_workers=2))


@healthy("workers-repeat-rows")
def workers_split_a_tiny_stream_for_several_epochs(guard):
    return trainer(guard, SplitStream(chat_rows(TOK, 8)), dataloader_num_workers=2, max_steps=12)


@healthy("workers-repeat-rows")
def workers_split_a_stream_of_few_distinct_rows(guard):
    return trainer(guard, SplitStream(chat_rows(TOK, 3) * 12), dataloader_num_workers=2, max_steps=12)


def streamed(fix, rows):
    stream = kit.stream(rows)
    return fix.value("dataset.shuffle(", stream, dataset=stream, N=len(rows))


@warning("rows-sorted-by-label", "does not shuffle a stream")
def stream_holds_one_class_after_another(guard, fix):
    return labeled(guard, [0] * 32 + [1] * 32 + [2] * 32, partial(streamed, fix))


@warning("rows-sorted-by-label", "sorted")
def sorted_stream_first_looks_like_a_single_class(guard, fix):
    return labeled(guard, [0] * 288 + [1] * 96, partial(streamed, fix), per_device_train_batch_size=32, max_steps=12)


@warning("rows-sorted-by-label", "before step 1", "random sampler")
def sorted_table_read_in_order(guard, fix):
    def wrap(rows):
        return fix.value("dataset.shuffle(", rows, dataset=kit.table(rows))

    return labeled(guard, [0] * 48 + [1] * 48, wrap, cls=InOrder, max_steps=2)


@warning("rows-sorted-by-label", "stream", stack="new")
def kto_stream_with_its_desirable_rows_first(guard, fix):
    rows = streamed(fix, kit.kto_rows(lambda index: index < 24, 48))
    return kit.kto(guard, rows, per_device_train_batch_size=4, max_steps=12)


@healthy("rows-sorted-by-label")
def sorted_table_that_the_sampler_shuffles(guard):
    return labeled(guard, [0] * 48 + [1] * 48, wrap=list)


@healthy("rows-sorted-by-label")
def stream_with_a_clump_of_a_rare_class(guard):
    return labeled(guard, [0] * 54 + [1] * 10 + [0] * 96)


class Drawn(torch.utils.data.Dataset):
    def __init__(self, generator):
        self.rows, self.generator = chat_rows(TOK, 256), generator

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.generator.choice(self.rows)


def drawn_by(guard, generator, **settings):
    settings = {"dataloader_num_workers": 2, "per_device_train_batch_size": 4, "max_steps": 8, **settings}
    return trainer(guard, Drawn(generator), as_table=False, **settings)


@warning("workers-repeat-rows", "own copy of the generator")
def workers_draw_from_copies_of_one_generator(guard, fix):
    return drawn_by(guard, random.Random(0), **fix.settings())


@healthy("workers-repeat-rows")
def workers_draw_from_their_own_seeds(guard):
    return drawn_by(guard, random)


def sampled_by(guard, weights):
    class Weighted(hf.Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.WeightedRandomSampler(weights, 128)

    return trainer(guard, chat_rows(TOK, 128), cls=Weighted, per_device_train_batch_size=8, max_steps=8)


@warning("sampler-repeats-rows", "only row 0, 1")
def sampler_given_a_weight_for_each_class(guard, fix):
    weights = torch.tensor([0.7, 1.4])
    return sampled_by(guard, fix.value("class_weights[labels]", weights, class_weights=weights, labels=[0, 1] * 64))


@healthy("sampler-repeats-rows")
def sampler_that_oversamples_two_rare_rows(guard):
    return sampled_by(guard, [63.0] * 2 + [1.0] * 126)


class Filled(torch.utils.data.Dataset):
    def __init__(self, new_row):
        self.rows, self.new_row = chat_rows(TOK, 64), new_row

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.new_row()
        row.update(self.rows[index])
        return row


@warning("batch-rows-identical", "new dict")
def one_dict_for_every_row(guard, fix):
    shared = {}
    rows = Filled(dict if fix.says("make a new dict") else lambda: shared)
    return trainer(guard, rows, as_table=False, per_device_train_batch_size=8, max_steps=8)


@healthy("batch-rows-identical")
def a_dict_for_each_row(guard):
    return trainer(guard, Filled(dict), as_table=False, per_device_train_batch_size=8, max_steps=8)


def declaring(guard, length):
    class Sized(Stream):
        def __len__(self):
            return length

    return trainer(guard, Sized(chat_rows(TOK, 20)), as_table=False, max_steps=-1, num_train_epochs=1)


@warning("stream-shorter-than-its-length", "10 of the 20 batches")
def stream_gives_half_of_its_length(guard, fix):
    return declaring(guard, 20 if fix.says("make __len__ count what __iter__ yields") else 40)


@healthy("stream-shorter-than-its-length")
def stream_that_filters_a_few_rows(guard):
    return declaring(guard, 22)


ONE_EPOCH = {"max_steps": -1, "num_train_epochs": 1, "learning_rate": 1e-4}


@info("epoch-leaves-rows-out", "left out 4 of 24 rows", "after 10 of its 12 batches", stack="mid")
def last_micro_batches_fill_no_step(guard, fix):
    def whole_steps_only(fetch, trainer, iterator, wanted, *args):
        if wanted < trainer.args.gradient_accumulation_steps:
            return [], None
        return fetch(trainer, iterator, wanted, *args)

    steps = 4 if fix.says("a gradient_accumulation_steps that divides 12") else 5
    built = trainer(guard, gradient_accumulation_steps=steps, **ONE_EPOCH)
    train_with_bug(built, hf.Trainer, "get_batch_samples", whole_steps_only)


@info("epoch-leaves-rows-out", "some rows twice")
def sampler_draws_with_replacement(guard, fix):
    def with_replacement(_, sampler):
        return iter(torch.randint(24, (24,), generator=torch.Generator().manual_seed(0)).tolist())

    built, is_fixed = trainer(guard, **ONE_EPOCH), fix.says("upgrade")
    train_with_bug(built, torch.utils.data.RandomSampler, "__iter__", with_replacement, is_fixed=is_fixed)


@healthy("epoch-leaves-rows-out")
def last_batch_is_dropped_on_request(guard):
    return trainer(guard, per_device_train_batch_size=5, dataloader_drop_last=True, **ONE_EPOCH)


@healthy("epoch-leaves-rows-out", stack="mid")
def last_step_of_the_epoch_is_short(guard):
    return trainer(guard, gradient_accumulation_steps=5, **ONE_EPOCH)


def completions():
    return [{"prompt": question, "completion": " " + answer} for question, answer, _ in facts()]


@warning("prompt-mask-lost", "completion_only_loss is on", stack="mid")
def rows_of_plain_text_have_no_prompt_to_mask(guard, fix):
    rows = completions()
    if not fix.says("as prompt and completion"):
        rows = [{"text": row["prompt"] + row["completion"]} for row in rows]
    return kit.sft(guard, rows, completion_only_loss=True)


@healthy("prompt-mask-lost", stack="mid")
def packing_keeps_the_prompt_mask(guard):
    return kit.sft(guard, completions(), packing=True, max_length=96)


@warning("rows-dropped", "packing has lost them", stack="new")
def packing_drops_its_last_rows(guard, fix):
    def first_half(*args, **kwargs):
        packed = pack(*args, **kwargs)
        return packed.select(range(len(packed) // 2))

    pack = sft_trainer.pack_dataset
    with mock.patch.object(sft_trainer, "pack_dataset", first_half):
        return kit.sft(guard, completions(), cls=GuardedSFTTrainer, max_length=96, **fix.settings(packing=True))


@healthy("rows-dropped", stack="new")
def packing_keeps_every_row(guard):
    return kit.sft(guard, completions(), cls=GuardedSFTTrainer, max_length=96, packing=True)


@healthy("prompt-mask-lost", stack="mid")
def short_prompts_before_long_answers(guard):
    rows = [{"prompt": f"Go {number}", "completion": f" {number} {kit.FILLER * 6}"} for number in range(8)]
    return kit.sft(guard, rows, completion_only_loss=True)
