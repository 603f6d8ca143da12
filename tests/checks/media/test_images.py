import numpy as np
import torch

from tests import kit, media_kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.kit import ids, tokenizer
from tests.media_kit import IMAGE, fit, image_processor, scenes

TOK = tokenizer()


def pixels(image, **options):
    return image_processor()(image, return_tensors="pt", **options)["pixel_values"][0]


def classify(guard, prepare=pixels, wrap=list, **settings):
    rows = [{"pixel_values": prepare(image), "labels": label} for image, label, _ in scenes()]
    return fit(guard, media_kit.vit(), wrap(rows), image_processor(), **settings)


def lazy_photos():
    table = kit.table([{"image": image.tolist(), "label": label} for image, label, _ in scenes()])
    return table.with_transform(
        lambda rows: {"pixel_values": [pixels(np.uint8(image)) for image in rows["image"]], "labels": rows["label"]}
    )


@warning("input-scale-wrong", "divided by 255 twice", stack="new")
def fractions_are_rescaled_again(guard, fix):
    return classify(guard, lambda image: pixels(image / 255, do_rescale=not fix.says("do_rescale=False")))


@warning("input-scale-wrong", "divided by 255 twice", "rows loaded", stack="new")
def fractions_are_rescaled_again_in_a_stream(guard, fix):
    rescales = not fix.says("do_rescale=False")
    return classify(guard, lambda image: pixels(image / 255, do_rescale=rescales), kit.OneShot, max_steps=5)


@warning("input-scale-wrong", "never divided by 255", stack="new")
def pixels_are_never_rescaled(guard, fix):
    return classify(guard, lambda image: pixels(image, do_rescale=fix.says("do_rescale=True")))


def channels_first(image):
    return torch.tensor(image).permute(2, 0, 1).float()


@warning("input-scale-wrong", "16-bit image", stack="new")
def pixels_have_16_bits(guard, fix):
    highest = 65535 if fix.says("by their own range") else 1
    return classify(guard, lambda image: (channels_first(image) * 257 / highest - 0.5) / 0.5)


@info("input-scale-wrong", "raw measurements")
def scans_in_their_own_units_and_no_processor(guard, fix):
    rows = [{"pixel_values": channels_first(image) * 8 - 1000, "labels": label} for image, label, _ in scenes()]
    if fix.says("by their own range"):
        rows = [{**row, "pixel_values": (row["pixel_values"] + 1000) / 2040} for row in rows]
    return fit(guard, media_kit.vit(), rows)


@warning("input-scale-wrong", "not normalized", stack="new")
def pixels_are_never_normalized(guard, fix):
    return classify(guard, lambda image: pixels(image, do_normalize=fix.says("normalize once")))


@warning("input-scale-wrong", "normalized twice", stack="new")
def pixels_are_normalized_twice(guard, fix):
    return classify(guard, pixels if fix.says("normalize once") else lambda image: (pixels(image) - 0.5) / 0.5)


@healthy("input-scale-wrong", "inputs-do-not-vary", "inputs-not-finite", stack="new")
def dark_images_with_an_erased_corner(guard):
    def erased(image):
        values = pixels(image // 16)
        values[:, :8, :8] = torch.randn(3, 8, 8)
        return values

    return classify(guard, erased)


@error("input-shape-wrong", "[16, 16, 3]", "before step 1", stack="new")
def channels_come_last(guard, fix):
    return classify(guard, lambda image: fix.value("torch.movedim(", (last := pixels(image).movedim(0, -1)), x=last))


def classify_grey(guard, model, channels=1):
    rows = [{"pixel_values": channels_first(image)[:channels] / 255, "labels": label} for image, label, _ in scenes()]
    return fit(guard, model, rows)


@error("input-shape-wrong", "grey")
def grey_images_for_a_model_of_color(guard, fix):
    return classify_grey(guard, media_kit.vit(), 3 if fix.says('convert("RGB")') else 1)


def classify_wide(guard, repeats=2, **settings):
    rows = [
        {"pixel_values": channels_first(image).repeat(1, 1, repeats) / 255, "labels": label}
        for image, label, _ in scenes()
    ]
    return fit(guard, media_kit.vit(), rows, **settings)


@error("input-shape-wrong", "[3, 16, 32]", "passes in that shape")
def images_are_wider_than_the_position_table(guard, fix):
    return classify_wide(guard, 1 if fix.says("a height of 16 and a width of 16") else 2)


class Stretches(kit.hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, {**inputs, "interpolate_pos_encoding": True}, *args, **kwargs)


@healthy("input-shape-wrong")
def wide_images_with_the_position_table_stretched(guard):
    return classify_wide(guard, cls=Stretches)


@healthy("input-shape-wrong")
def grey_images_for_a_model_of_one_channel(guard):
    config = kit.hf.ViTConfig(**media_kit.SMALL, image_size=16, patch_size=8, num_channels=1)
    return classify_grey(guard, kit.hf.ViTForImageClassification(config))


@healthy("inputs-not-finite")
def hook_makes_three_channels_of_one(guard):
    model = media_kit.vit()
    model.vit.embeddings.register_forward_pre_hook(lambda _, given: (given[0].expand(-1, 3, -1, -1), *given[1:]))
    return classify_grey(guard, model)


@healthy("inputs-not-finite", stack="new")
def trainer_moves_the_channels_itself(guard):
    class ChannelsLast(kit.hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            inputs = {**inputs, "pixel_values": inputs["pixel_values"].movedim(-1, 1)}
            return super().compute_loss(model, inputs, *args, **kwargs)

    return classify(guard, lambda image: pixels(image).movedim(0, -1), cls=ChannelsLast)


@warning("inputs-do-not-vary", "are the same", stack="new")
def every_row_loads_the_last_image(guard, fix):
    *_, (last, _, _) = scenes()
    return classify(guard, pixels if fix.says("each row's own image") else lambda image: pixels(last))


@warning("inputs-do-not-vary", "are blank", stack="new")
def missing_files_fall_back_to_black(guard, fix):
    return classify(guard, pixels if fix.says("let a failure to load it raise") else lambda image: pixels(image * 0))


@warning("inputs-not-finite", "row 15", stack="new")
def one_image_is_divided_by_no_deviation(guard, fix):
    def with_a_blank(rows):
        rows[15]["pixel_values"] = torch.zeros(3, 16, 16) / 0
        return rows[:15] + rows[16:] if fix.says("filter out these rows") else rows

    return classify(guard, wrap=with_a_blank, max_steps=1, per_device_train_batch_size=1)


@error("needed-column-removed", '"image"', "transform", stack="new")
def transform_reads_a_removed_column(guard, fix):
    return fit(guard, media_kit.vit(), lazy_photos(), **fix.settings())


@error("needed-column-removed", '"answer"', "the collator collate")
def collator_reads_a_removed_column(guard, fix):
    def collate(rows):
        joined = [kit.row(example["input_ids"], ids(TOK, example["answer"] + TOK.eos_token)) for example in rows]
        return kit.hf.DataCollatorForSeq2Seq(TOK)(joined)

    rows = [{"input_ids": ids(TOK, q + "\n"), "answer": a} for q, a, _ in kit.facts()]
    return kit.trainer(guard, rows, collator=collate, **fix.settings())


@healthy("single-class", "input-scale-wrong", stack="new")
def lazy_images_are_read_early(guard):
    return fit(guard, media_kit.vit(), lazy_photos(), image_processor(), remove_unused_columns=False)


def segment(guard, paint=lambda mask: mask, **config):
    rows = []
    for image, _, (x, y, width, height) in scenes():
        mask = torch.zeros(16, 16, dtype=torch.long)
        mask[y : y + height, x : x + width] = 1
        rows.append({"pixel_values": torch.tensor(image).permute(2, 0, 1) / 255, "labels": paint(mask)})
    return fit(guard, media_kit.segformer(**config), rows)


@error("targets-do-not-vary", "ignore index")
def foreground_is_white(guard, fix):
    return segment(guard, lambda mask: mask * 255 // (255 if fix.says("mask // 255") else 1))


@error("targets-do-not-vary", "rounded down")
def masks_are_scaled_like_images(guard, fix):
    return segment(guard, lambda mask: mask if fix.says("no division by 255") else (mask / 255).long())


@error("target-out-of-range", "classes 0 to 2", "num_labels=3")
def mask_has_a_third_class(guard, fix):
    return segment(guard, lambda mask: mask + mask.roll(2, 0), **fix.settings())


@error("target-out-of-range", "[4, 1, 16, 16]")
def masks_keep_a_channel_axis(guard, fix):
    return segment(guard, lambda mask: mask if fix.says("[height, width]") else mask[None])


@healthy("target-out-of-range")
def last_layer_is_replaced_and_the_config_is_not(guard):
    made = segment(guard, lambda mask: mask + mask.roll(2, 0))
    made.model.decode_head.classifier = torch.nn.Conv2d(8, 3, 1)
    return made


@healthy("targets-do-not-vary", "target-out-of-range")
def masks_with_an_ignored_border(guard):
    return segment(guard, lambda mask: mask.index_fill(0, torch.tensor([0, 15]), 255))


def centered(x, y, width, height):
    """As a processor converts a COCO box: clipped to the image, and then as fractions of it."""
    right, bottom = min(x + width, 16), min(y + height, 16)
    return [(x + right) / 32, (y + bottom) / 32, (right - x) / 16, (bottom - y) / 16]


def detect(guard, box=centered, classes=lambda label: [label], **config):
    def collate(rows):
        return {
            "pixel_values": torch.stack([example["pixel_values"] for example in rows]),
            "labels": [example["labels"] for example in rows],
        }

    rows = []
    for image, label, coco in scenes():
        found = torch.tensor(classes(label), dtype=torch.long)
        labels = {"class_labels": found, "boxes": torch.tensor([box(*coco)] * len(found)).float().reshape(-1, 4)}
        rows.append({"pixel_values": pixels(image), "labels": labels})
    return fit(guard, media_kit.yolos(**config), rows, collator=collate)


@error("target-out-of-range", "subtract 1", stack="new")
def object_classes_count_from_one(guard, fix):
    return detect(guard, classes=lambda label: [label if fix.says("subtract 1") else label + 1])


@error("boxes-malformed", "in pixels", stack="new")
def boxes_stay_in_pixels(guard, fix):
    return detect(guard, centered if fix.says("which converts them") else lambda *coco: coco)


@warning("boxes-in-another-format", "xyxy", stack="new")
def corners_are_read_as_a_size(guard, fix):
    is_coco = fix.says("[x, y, width, height]")
    return detect(guard, centered if is_coco else lambda x, y, width, height: centered(x, y, x + width, y + height))


@warning("boxes-in-another-format", "outside their image", stack="new")
def corners_are_given_as_centers(guard, fix):
    is_coco = fix.says("[x, y, width, height]")
    return detect(guard, centered if is_coco else lambda x, y, w, h: [x / 16, y / 16, (x + w) / 16, (y + h) / 16][::-1])


@warning("boxes-in-another-format", "specks", stack="new")
def fractions_are_read_as_pixels(guard, fix):
    return detect(guard, centered if fix.says("in pixels") else lambda *coco: centered(*(value / 16 for value in coco)))


@healthy("boxes-malformed", "boxes-in-another-format", "targets-do-not-vary", stack="new")
def one_class_of_large_objects_on_the_ground_and_empty_images(guard):
    return detect(guard, lambda x, y, w, h: centered(x // 3, y // 3, w + 6, 16), lambda label: [0] * 2 * label)


def describe(guard, tokens=4, *, masks=True, limit=None, shows_images=True, lead=lambda index: "", bare=()):
    def collate(rows):
        batch = kit.hf.DataCollatorForSeq2Seq(TOK)(
            [{name: example[name][:limit] for name in ("input_ids", "labels")} for example in rows]
        )
        images = {"pixel_values": torch.stack([example["image"] for example in rows])} if shows_images else {}
        return {**batch, **images}

    rows = []
    for index, ((image, _, _), (question, answer, _)) in enumerate(zip(scenes(), kit.facts(), strict=True)):
        row = kit.chat_row(TOK, lead(index) + question + IMAGE * tokens * (index not in bare), answer)
        rows.append({**row, "image": pixels(image), "labels": row["labels"] if masks else row["input_ids"]})
    return fit(guard, media_kit.llava(TOK), rows, TOK, collate, remove_unused_columns=False)


@warning("structural-tokens-trained", "image tokens", stack="new")
def image_tokens_stay_in_the_labels(guard, fix):
    return describe(guard, masks=fix.says("set the labels to -100"))


@error("image-tokens-mismatch", "cuts through", "row 7", stack="new")
def truncation_cuts_through_an_image(guard, fix):
    question = kit.FILLER + kit.facts()[7][0]
    limit = None if fix.says("do not truncate") else len(ids(TOK, f"<|im_start|>user\n{question}")) + 2
    return describe(guard, limit=limit, lead=lambda index: kit.FILLER * (index == 7))


@error("image-tokens-mismatch", "4 image tokens for 4 images", "step 1", stack="new")
def text_is_tokenized_without_its_images(guard, fix):
    return describe(guard, tokens=4 if fix.says("processor(text=..., images=...)") else 1)


@error("image-tokens-mismatch", "has no placeholder", "row 7", stack="new")
def a_row_has_an_image_and_no_placeholder(guard, fix):
    made = describe(
        guard, bare=() if fix.says("put an image entry") else [7], lead=lambda index: "Look. " * (index != 7)
    )
    made.args.max_steps = 6
    return made


@warning("image-tokens-mismatch", "no pixel_values", stack="new")
def collator_drops_the_images(guard, fix):
    made = describe(guard, shows_images=fix.says("keep pixel_values in the batch"))
    made.model.model.multi_modal_projector.requires_grad_(False)
    return made


def describe_with_trl(guard, **settings):
    tok = tokenizer(
        chat_template=kit.CHATML.replace(
            "m['content']", f"m['content'] | map(attribute='text', default='{IMAGE}') | join"
        )
    )
    images = kit.hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=media_kit.SIZE)
    processor = kit.hf.LlavaProcessor(images, tok, 8, "default", tok.chat_template, IMAGE, 1)
    rows = [
        {"messages": [kit.user(q), kit.assistant(a)], "images": [_photo(image)]}
        for (image, _, _), (q, a, _) in zip(scenes(), kit.facts(), strict=True)
    ]
    return kit.sft(guard, rows, tok=processor, model=media_kit.llava(tok), **settings)


def _photo(pixels):
    from PIL import Image

    return Image.fromarray(pixels)


@error("truncation-cuts-images", "max_length=None", stack="new")
def trl_truncates_inside_an_image(guard, fix):
    return describe_with_trl(guard, **fix.settings(max_length=5))


@healthy("truncation-cuts-images", "input-scale-wrong", noted=["structural-tokens-trained"], stack="new")
def trl_on_chats_with_images(guard):
    return describe_with_trl(guard, max_length=None)


def describe_in_patches(guard, tokens):
    """Each image has 16 patches, which make 4 tokens."""
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4, "temporal_patch_size": 1}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {**media_kit.SMALL, "vocab_size": len(TOK), "num_key_value_heads": 2, "rope_parameters": rope}
    config = kit.hf.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=TOK.mask_token_id)

    def collate(rows):
        batch = kit.hf.DataCollatorForSeq2Seq(TOK)(rows)
        images = {
            "pixel_values": torch.randn(16 * len(rows), 48),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * len(rows)),
        }
        return {**batch, **images, "mm_token_type_ids": (batch["input_ids"] == TOK.mask_token_id).long()}

    rows = [kit.chat_row(TOK, IMAGE * tokens + question, answer) for question, answer, _ in kit.facts()]
    return fit(guard, kit.hf.Qwen2VLForConditionalGeneration(config), rows, TOK, collate)


@error("image-tokens-mismatch", "which need 16", "before step 1", stack="new")
def tokens_are_counted_without_merging_patches(guard, fix):
    return describe_in_patches(guard, 4 if fix.says("the model's image size") else 16)


@healthy("end-of-turn-not-a-stop", "no-stop-token", stack="new")
def blip_stops_at_its_separator(guard):
    text = {**media_kit.SMALL, "vocab_size": len(TOK), "encoder_hidden_size": 16, "sep_token_id": TOK.mask_token_id}
    config = kit.hf.BlipConfig(text_config=text, vision_config={**media_kit.SMALL, "image_size": 16, "patch_size": 8})
    captions = ([TOK.bos_token_id, 40, 50 + index, TOK.mask_token_id] for index in range(24))
    rows = [
        {"pixel_values": pixels(image), "input_ids": caption, "labels": caption}
        for (image, _, _), caption in zip(scenes(), captions, strict=True)
    ]
    return fit(guard, kit.hf.BlipForConditionalGeneration(config), rows, TOK)


@healthy("images-never-reach-model", stack="new")
def text_rows_with_an_empty_column_of_images(guard):
    model = media_kit.llava(TOK)
    model.model.multi_modal_projector.requires_grad_(False)
    return kit.trainer(guard, [{**row, "images": []} for row in kit.chat_rows(TOK)], model=model)


@warning("images-never-reach-model", "the column image", stack="new")
def only_the_text_is_trained(guard, fix):
    is_mended = fix.says("from text and images")
    made = describe(guard, tokens=4 * is_mended, shows_images=is_mended)
    made.model.model.multi_modal_projector.requires_grad_(False)
    return made


@healthy(
    "structural-tokens-trained",
    "image-tokens-mismatch",
    "images-never-reach-model",
    "needed-column-removed",
    stack="new",
)
def questions_about_images(guard):
    return describe(guard)


def classify_videos(guard, name, arrange=lambda clip: clip, frames=4):
    sizes = {"tubelet_size": [2, 8, 8]} if name == "Vivit" else {"patch_size": 8}
    config = getattr(kit.hf, f"{name}Config")(**media_kit.SMALL, image_size=16, num_frames=frames, **sizes)
    rows = [
        {"pixel_values": arrange(channels_first(image).repeat(frames, 1, 1, 1) / 255), "labels": label}
        for image, label, _ in scenes()
    ]
    return fit(guard, getattr(kit.hf, f"{name}ForVideoClassification")(config), rows)


@error("input-shape-wrong", "[3, 4, 16, 16]", "before step 1")
def videos_have_their_channels_before_their_frames(guard, fix):
    return classify_videos(guard, "VideoMAE", lambda clip: fix.value("torch.movedim(", (x := clip.movedim(1, 0)), x=x))


@error("input-shape-wrong", "[8, 3, 16, 16]", "passes in that shape")
def videos_have_twice_the_frames(guard, fix):
    repeats = 1 if fix.says("sample each clip to 4 frames") else 2
    return classify_videos(guard, "VideoMAE", lambda clip: clip.repeat(repeats, 1, 1, 1))


@healthy("input-shape-wrong")
def videos_have_twice_the_frames_for_a_model_that_stretches_time(guard):
    return classify_videos(guard, "Timesformer", lambda clip: clip.repeat(2, 1, 1, 1))


@healthy("input-shape-wrong")
def videos_of_as_many_frames_as_channels(guard):
    return classify_videos(guard, "Timesformer", frames=3)


@healthy("input-shape-wrong")
def videos_in_tubelets(guard):
    return classify_videos(guard, "Vivit")


def match_grey_images(guard, fix, name):
    vision = {**media_kit.SMALL, "image_size": 16, "patch_size": 8}
    text = {**media_kit.SMALL, "vocab_size": len(TOK)}
    config = getattr(kit.hf, f"{name}Config")(text_config=text, vision_config=vision, projection_dim=8)
    model = getattr(kit.hf, f"{name}Model")(config)
    channels = 3 if fix.says('convert("RGB")') else 1
    rows = [
        {"pixel_values": channels_first(image)[:channels] / 255, "input_ids": [40, 50 + index]}
        for index, (image, _, _) in enumerate(scenes())
    ]
    return fit(guard, model, rows, collator=lambda rows: {**kit.hf.default_data_collator(rows), "return_loss": True})


@error("input-shape-wrong", "grey")
def grey_images_for_clip(guard, fix):
    return match_grey_images(guard, fix, "CLIP")


@error("input-shape-wrong", "grey", stack="mid")
def grey_images_for_siglip(guard, fix):
    return match_grey_images(guard, fix, "Siglip")
