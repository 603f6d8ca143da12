import numpy as np
import torch
import transformers as hf

from tests import kit, media_kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.kit import facts, ids, tokenizer
from tests.media_kit import fit, waves

TOK = tokenizer()


def letters(index):
    return [6 + (index * 7 + place * place) % 5 for place in range(3 + index % 3)] + [1 + index % 2]


def transcribe(guard, transcript=letters, *, padding=-100, loudness=1, **config):
    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(example["labels"]) for example in rows], True, padding)
        return {"input_values": torch.stack([example["input_values"] for example in rows]), "labels": labels}

    rows = [
        {"input_values": torch.tensor(wave * loudness), "labels": transcript(at)} for at, wave in enumerate(waves())
    ]
    return fit(guard, media_kit.wav2vec2(**config), rows, TOK, collate)


def one_is_long(index):
    return letters(index) * (5 if index == 9 else 1)


@error("clip-too-short", "row 9", "16 frames")
def one_transcript_is_longer_than_its_frames(guard, fix):
    return transcribe(guard, letters if fix.says("filter out these rows") else one_is_long)


@info("clip-too-short", "teach nothing")
def long_transcript_is_skipped_by_the_loss(guard, fix):
    return transcribe(guard, letters if fix.says("filter out these rows") else one_is_long, ctc_zero_infinity=True)


@healthy("clip-too-short", "structural-tokens-trained", "targets-do-not-vary", "input-scale-wrong")
def transcript_takes_every_frame(guard):
    return transcribe(guard, lambda index: [6, 7] * 8 if index == 9 else letters(index))


@warning("structural-tokens-trained", "blank")
def padding_of_transcripts_is_not_masked(guard, fix):
    return transcribe(guard, padding=-100 if fix.says("padding of the labels to -100") else 0)


@warning("structural-tokens-trained", "unknown token")
def transcripts_are_in_the_other_case(guard, fix):
    is_mended = fix.says("into the case")
    return transcribe(
        guard, letters if is_mended else lambda index: [TOK.unk_token_id, *letters(index)[-1:]] * (1 + index % 3)
    )


@error("target-out-of-range", "vocab_size=11")
def vocabulary_is_larger_than_the_head(guard, fix):
    return transcribe(guard, **fix.settings(vocab_size=8))


@warning("input-scale-wrong", "16-bit")
def samples_are_integers(guard, fix):
    return transcribe(guard, loudness=1 if fix.says("divide the samples by 32768") else 32768)


@error("input-shape-wrong", "1,600 samples", "needs 2,000")
def clips_are_shorter_than_a_masked_span(guard, fix):
    return transcribe(guard, **fix.settings(mask_time_prob=0.05, mask_time_length=20))


@healthy("input-shape-wrong")
def clips_are_as_long_as_a_masked_span(guard):
    return transcribe(guard, mask_time_prob=0.05, mask_time_length=16)


def dictate(guard, text=lambda answer: answer, loudness=1, mel_bins=80, padding="max_length"):
    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(example["labels"]) for example in rows], True, -100)
        return {
            "input_features": torch.tensor(np.array([example["input_features"] for example in rows])),
            "labels": labels,
        }

    extractor = hf.WhisperFeatureExtractor(mel_bins, chunk_length=1)
    rows = [
        {
            "input_features": extractor(wave * loudness, sampling_rate=16000, padding=padding).input_features[0],
            "labels": ids(TOK, text(a) + TOK.eos_token),
        }
        for wave, (_, a, _) in zip(waves(12000), facts(), strict=True)
    ]
    collate.tokenizer = TOK
    model = media_kit.whisper(TOK)
    model.model.encoder.embed_positions.requires_grad_(False)
    return fit(guard, model, rows, extractor, collate)


@warning("structural-tokens-trained", "startoftranscript")
def whisper_labels_keep_their_start_token(guard, fix):
    return dictate(guard, lambda answer: answer if fix.says("labels[:, 1:]") else TOK.bos_token + answer)


@warning("input-scale-wrong", "16-bit")
def whisper_hears_integers(guard, fix):
    return dictate(guard, loudness=1 if fix.says("divide the samples by 32768") else 32768)


@error("input-shape-wrong", "[128, 100]", "mel bins")
def features_are_of_another_whisper(guard, fix):
    return dictate(guard, mel_bins=80 if fix.says("the same checkpoint") else 128)


@error("input-shape-wrong", "[80, 75]", "whole windows")
def features_are_padded_to_the_longest_clip(guard, fix):
    return dictate(guard, padding="max_length" if fix.says("default padding") else "longest")


@healthy("input-shape-wrong")
def whisper_is_changed_to_keep_every_frame(guard):
    made = dictate(guard)
    config = made.model.config
    config.max_source_positions = 100
    made.model.model.encoder = encoder = type(made.model.model.encoder)(config)
    encoder.embed_positions.requires_grad_(False)
    encoder.conv2.stride = (1,)
    return made


@warning("transcript-outruns-clip", "all 24 clips")
def transcripts_are_of_the_whole_recording(guard, fix):
    return dictate(guard, lambda answer: answer if fix.says("split long recordings") else answer + kit.FILLER[:68])


@healthy("transcript-outruns-clip", "structural-tokens-trained", "input-scale-wrong", "no-stop-token")
def loud_clips_for_whisper(guard):
    return dictate(guard, loudness=3)


def extract(guard, span):
    """`span` is given the row's number, its encoding, and the answer's first and last character in the context."""
    rows = []
    for index, (question, answer, other) in enumerate(facts()):
        context = f"{kit.FILLER[: 68 * (1 + index % 2)]}{other} {answer}"
        encoded = TOK(f"<|bos|>{question}<|im_end|>", context + "<|im_end|>")
        start, end = span(index, encoded, context.index(answer), len(context) - 1)
        rows.append({"input_ids": encoded["input_ids"], "start_positions": start, "end_positions": end})
    model = kit.bert(TOK, hf.BertForQuestionAnswering)
    return kit.trainer(guard, rows, model=model, collator=hf.DataCollatorWithPadding(TOK))


def by_tokens(index, encoded, first, last):
    return encoded.char_to_token(first, sequence_index=1), encoded.char_to_token(last, sequence_index=1)


@error("spans-misplaced", "pass the end of the row")
def spans_count_characters(guard, fix):
    return extract(guard, by_tokens if fix.says("char_to_token") else lambda index, encoded, *characters: characters)


@warning("spans-misplaced", "12 of 24 rows")
def spans_of_one_source_count_characters(guard, fix):
    def mixed(index, encoded, *characters):
        return characters if index % 2 else by_tokens(index, encoded, *characters)

    return extract(guard, by_tokens if fix.says("char_to_token") else mixed)


@warning("spans-misplaced", "lie in the question")
def spans_ignore_the_question_before_them(guard, fix):
    def in_context_alone(index, encoded, first, last):
        return (3, 4) if index % 2 else by_tokens(index, encoded, first, last)

    return extract(guard, by_tokens if fix.says("sequence_index=1") else in_context_alone)


@error("spans-do-not-vary", "all 24 rows")
def answer_is_sought_in_the_question(guard, fix):
    def in_the_question(index, encoded, first, last):
        return encoded.char_to_token(first) or 0, encoded.char_to_token(last) or 0

    return extract(guard, by_tokens if fix.says("among the context's tokens") else in_the_question)


@healthy("spans-misplaced", "spans-do-not-vary")
def most_windows_have_no_answer(guard):
    return extract(guard, lambda index, *found: (0, 0) if index % 8 else by_tokens(index, *found))


@warning("input-scale-wrong", "16-bit")
def whisper_classifies_integers(guard, fix):
    extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    loudness = 1 if fix.says("divide the samples by 32768") else 32768
    features = extractor([wave * loudness for wave in waves(12000)], sampling_rate=16000).input_features
    rows = [{"input_features": torch.tensor(clip), "labels": index % 2} for index, clip in enumerate(features)]
    model = hf.WhisperForAudioClassification(media_kit.whisper(TOK).config)
    model.encoder.embed_positions.requires_grad_(False)
    return fit(guard, model, rows, extractor)


def tag_sounds(guard, spectrogram):
    model = hf.ASTForAudioClassification(hf.ASTConfig(**media_kit.SMALL, max_length=40, num_mel_bins=32))
    return fit(guard, model, [{"input_values": spectrogram(), "labels": index % 2} for index in range(media_kit.ROWS)])


@error("input-shape-wrong", "[32, 40]", "frames first")
def spectrograms_have_their_mel_bins_first(guard, fix):
    return tag_sounds(guard, lambda: fix.value("torch.t(", (x := torch.randn(32, 40)), x=x))


@error("input-shape-wrong", "[100, 32]", "passes in that shape")
def spectrograms_are_too_long(guard, fix):
    frames = 40 if fix.says("cut each clip to 40 frames") else 100
    return tag_sounds(guard, lambda: torch.randn(frames, 32))


@healthy("input-shape-wrong")
def spectrograms_are_shorter_by_less_than_a_patch(guard):
    return tag_sounds(guard, lambda: torch.randn(38, 32))


@healthy("inputs-not-finite")
def positions_are_resized_for_other_mel_bins(guard):
    made = tag_sounds(guard, lambda: torch.randn(40, 16))
    embeddings = made.model.audio_spectrogram_transformer.embeddings
    embeddings.position_embeddings = torch.nn.Parameter(torch.zeros(1, 5, 16))
    return made
