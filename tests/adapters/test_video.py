"""What every family that takes video must do."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import vlmlens as vl
from tests.adapters.test_geometry import moved
from tests.checkpoints import FAMILIES, LLAVA_CHAT, WITH_VIDEO
from tests.plain import STEM, TEXT, close, copying, picture
from vlmlens import Lens, SelectionError, Site, at, load_video, plots

every_family = pytest.mark.parametrize("family", WITH_VIDEO)

LEAD = vl.logit_diff("red", "blue")
INDICES, RATE = [0, 40, 80, 120, 160], 25  # five frames, so that one is left over where a token shows two


def frames(seed, count=5, size=(70, 50)):
    return [picture(10 * seed + frame, size) for frame in range(count)]


def clip(seed):
    return load_video(frames(seed), times=[index / RATE for index in INDICES])


def encoded(plain, seed, images=()):
    """As transformers takes frames that were sampled from a file of 8 seconds."""
    parts = [*({"type": "image"} for _ in images), {"type": "video"}, {"type": "text", "text": TEXT}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": STEM}]}]
    text = plain.processor.apply_chat_template(messages, continue_final_message=True)
    found = plain.processor(
        text=[text],
        images=[list(images)] if images else None,
        videos=[[np.stack(frames(seed))]],
        video_metadata=[{"total_num_frames": 200, "fps": RATE, "duration": 8.0, "frames_indices": list(INDICES)}],
        do_sample_frames=False,
        add_special_tokens=not text.startswith("<s>"),
        return_tensors="pt",
    )
    return {name: x for name, x in found.items() if name != "video_metadata"}


@every_family
def test_ids_logits_and_greedy_text_equal_transformers(model, plain, family):
    # SmolVLM's processor drops an image's pixels if there is a video too.
    for images in [[]] if family == "smolvlm" else [[], [picture(7)]]:
        inputs, encoding = model.prepare(TEXT, images, videos=clip(0), prefill=STEM), encoded(plain, 0, images)
        assert inputs.tokens.equal(encoding["input_ids"])
        close(model(inputs), plain.logits(encoding))
    assert model.generate(model.encode(inputs), max_new_tokens=6) == [plain.generate(encoding, 6)]


@every_family
def test_a_mixed_batch_equals_its_rows_alone_with_the_tower_hooked(model):
    videos = [clip(0), None, frames(1, count=2, size=(40, 64))]
    batch = model.prepare([TEXT, "What?", TEXT], [picture(8), [picture(7), picture(6)], None], videos=videos)
    hooks = [(lambda name: name.startswith("vision"), lambda x, hook: x * 0.9)]
    together = model.run_with_hooks(batch, fwd_hooks=hooks)
    for row in range(3):
        close(together[row, batch.mask[row]], model.run_with_hooks(batch[row], fwd_hooks=hooks)[0], 2e-4)
    assert [[len(each) for each in row] for row in batch.clips] == [[5], [], [2]]


@every_family
def test_a_frame_and_a_box_select_what_a_spot_moves(model):
    grey = Image.new("RGB", (233, 201), (90, 90, 90))
    spotted = grey.copy()
    ImageDraw.Draw(spotted).rectangle((140, 60, 153, 73), fill="yellow")
    clean, painted = (
        model.prepare(TEXT, picture(0), videos=[grey, grey, third, grey, grey]) for third in (grey, spotted)
    )
    inner, outer = (at.frame(2) & at.box(140 - pad, 60 - pad, 154 + pad, 74 + pad, image=1) for pad in (-4, 14))
    for name, axis in (("hook_embed", "token"), ("vision.blocks.0.hook_resid_post", "patch")):
        if name in model.hook_dict:
            changed = moved(model, clean, painted, name)
            assert changed[clean.select(inner, axis=axis)].float().mean() > 0.7
            assert not changed[~clean.select(outer, axis=axis)].any()


@every_family
def test_a_sweep_over_frames_equals_torch_hooks(model, plain):
    base, source = (model.prepare(TEXT, videos=clip(seed), prefill=STEM) for seed in (0, 1))
    regions = {"first": at.frame(0), "last": at.frame(-1)}
    sweep = vl.patch_sweep(model, base, source, "resid_pre", where=regions, layers=1, metric=LEAD)
    encoding = encoded(plain, 0)
    theirs = plain.record(encoded(plain, 1), "resid_pre")[1]
    hooks = [("resid_pre", 1, copying(theirs, base.select(where)[0])) for where in regions.values()]
    close(sweep.scores[0, 0], torch.stack([plain.lead(encoding, hook) for hook in hooks]) - plain.lead(encoding))


@pytest.mark.parametrize("family", ["qwen2_5_vl"])
def test_text_after_a_long_clip_goes_on_from_its_last_position(model):
    inputs = model.prepare(TEXT, videos=load_video(frames(0, count=6), fps=0.01))
    assert inputs.positions.max() > inputs.positions[0, 0, -1] + 100
    as_typed = model.prepare(TEXT, videos=inputs.clips[0][0], prefill="red")
    assert inputs.extended([as_typed.tokens[0, inputs.shape[1] :].tolist()]).positions.equal(as_typed.positions)


@pytest.mark.parametrize(
    ("family", "stamps"), [("qwen3_vl", ["<0.2 seconds>", "<34.1 seconds>"]), ("smolvlm", ["00:00", "00:07", "01:01"])]
)
def test_uneven_times_reach_the_model(model, stamps):
    inputs = model.prepare(TEXT, videos=load_video(frames(0, count=4), times=[0, 0.4, 7.2, 61]))
    assert all(stamp in "".join(inputs.str_tokens()) for stamp in stamps)


@pytest.mark.parametrize("family", ["llava_onevision"])
def test_a_template_that_puts_images_first_keeps_each_pictures_tokens(checkpoint, family):
    sorting = LLAVA_CHAT.replace("in m['content']", "in m['content'] | sort(attribute='type')")
    model = vl.HookedVLM.from_pretrained(checkpoint(family), processor_kwargs={"chat_template": sorting})
    parts = [{"type": "image", "image": picture(0)}, {"type": "video", "video": clip(0)}]
    in_order, reversed_ = (model.prepare([{"role": "user", "content": each}]) for each in (parts, parts[::-1]))
    assert model(reversed_).equal(model(in_order))
    assert (reversed_.tokens[reversed_.select(at.video())] == model.processor.video_token_id).all()


def test_frames_may_be_encoded_pictures(model):
    files = [io.BytesIO() for _ in range(5)]
    for file, frame in zip(files, frames(0), strict=True):
        frame.save(file, "PNG")
    as_bytes = model.prepare(TEXT, videos=[file.getvalue() for file in files])
    assert as_bytes.pictures[0].key == model.prepare(TEXT, videos=frames(0)).pictures[0].key


def test_a_token_of_two_frames_belongs_to_both(model):
    inputs = model.prepare(TEXT, videos=[clip(0), frames(1, count=2)])
    first, second, third = (inputs.select(at.frame(n)) for n in range(3))
    assert first.equal(second) and not (first & third).any()
    assert inputs.select(at.frame(slice(None))).equal(inputs.select(at.video(0)))
    assert inputs.select(at.frame(0, video=1)).equal(inputs.select(at.image(1)))
    with pytest.raises(SelectionError, match="5 sampled frames"):
        inputs.select(at.frame(5))
    with pytest.raises(SelectionError, match="0 video"):
        model.prepare(TEXT, picture(0)).select(at.frame(0))


def test_messages_arrays_and_batches_give_the_same_rows(model):
    expected = model.prepare(TEXT, videos=load_video(frames(0), fps=2))
    part = {"type": "video", "video": frames(0), "fps": 2}
    in_a_message = model.prepare([{"role": "user", "content": [part, {"type": "text", "text": TEXT}]}])
    for_all_rows = model.prepare([TEXT, TEXT], videos=np.stack(frames(0)))
    assert in_a_message.clips[0][0].times == (0, 0.5, 1, 1.5, 2)
    close(model(in_a_message + for_all_rows), model(expected).expand(3, -1, -1))


@pytest.mark.parametrize("family", ["llava_onevision"])
def test_a_saved_lens_draws_a_strip_of_frames(model, tmp_path):
    inputs = model.prepare(TEXT, videos=clip(0))
    vl.logit_lens(model, inputs, where=at.video(), layers=3).save(tmp_path / "lens")
    lens = Lens.load(tmp_path / "lens")
    assert lens.inputs.clips[0][0].times == clip(0).times and model(lens.inputs).equal(model(inputs))
    assert len(plots.lens_overlay(lens).layout.images) == 5
    figure = plots.overlay(inputs, inputs.select(at.frame(3)).float())
    assert [float(np.nanmean(trace.z)) for trace in figure.data] == [0, 0, 0, 1, 0]
    assert figure.layout.annotations[3].text == "frame 3, 4.80 s"
    assert len({image.source for image in figure.layout.images}) == 5


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_clips_that_differ_only_in_time_are_not_packed_as_one(model):
    videos = [load_video(frames(0), fps=fps) for fps in (1, 1, 0.1)]
    inputs = model.prepare([TEXT, "What?", TEXT], videos=videos)
    found = vl.collect(model, inputs, Site("resid_post", layers=3, where=at.last)).values[:, 0, 0]
    close(found, model.run_with_cache(inputs)[1]["resid_post", 3][:, -1])


@pytest.mark.parametrize("family", ["llava", "gemma3", "paligemma", "idefics3"])
def test_other_families_refuse_by_name(model, family):
    assert family in set(FAMILIES) - set(WITH_VIDEO)
    with pytest.raises(ValueError, match="Processor takes no video"):
        model.prepare(TEXT, videos=clip(0))
