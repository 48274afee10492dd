"""The page is used in headless Chromium, and what it shows is compared with the library and with plain transformers."""

import re
from urllib.request import urlopen

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.explorer.firefox import opened_in_firefox
from tests.plain import STEM, TEXT, Plain, picture
from vlmlens import Site, at
from vlmlens._engine.generation import written_tokens
from vlmlens._inputs.words import words_of

N_TOKENS = 8
HOSTILE = '</script><img src=x onerror="document.title=1"><b>bold</b> {{ 7*7 }} &amp; <!-- \u202e é 猫'
LAPTOP = {"width": 1366, "height": 768}


@pytest.fixture
def inputs(model):
    return model.prepare(TEXT, picture(0, (140, 100)), prefill=STEM)


@pytest.fixture
def use(browse, model, inputs, tmp_path):
    """Writes a page, and hands it to the decorated function."""

    def with_page(check, shown=inputs, **options):
        vl.explore(model, shown, max_new_tokens=N_TOKENS, **options).save(tmp_path / "page.html")
        browse(tmp_path / "page.html", check)

    return with_page


def answer(model, inputs):
    (ids,) = written_tokens(model, inputs, N_TOKENS, None)
    return ids, words_of(inputs.rows[0].vocabulary, ids)


def last_number(text):
    return float(re.findall(r"[-+]?\d+\.?\d*(?:e[-+]\d+)?", text)[-1])


def on_the_picture(page, number=0):
    return torch.tensor(list(map(last_number, page.locator("figure").nth(number).locator(".cell").all_text_contents())))


def on_the_heads(page):
    titles = page.locator(".head").evaluate_all("heads => heads.map(head => [head.dataset.head, head.title])")
    return torch.tensor([last_number(title) for _, title in sorted(titles, key=lambda pair: int(pair[0]))])


def as_printed(shown, exact):
    torch.testing.assert_close(shown, exact, rtol=6e-3, atol=1e-5)


def test_each_words_map_probability_and_pushes_are_the_librarys(use, model, inputs):
    ids, words = answer(model, inputs)
    assert len(words) > 1

    @use
    def check(page):
        assert page.locator(".word").count() == len(words)
        for number, word in enumerate(words):
            page.locator(".word").nth(number).click()
            before = inputs.extended([ids[: word.start]])
            metric = vl.answer_logprob(vl.exactly(word.ids))
            as_printed(on_the_picture(page), vl.saliency(model, before, metric=metric).scores[before.image_index >= 0])
            probability = float(vl.evaluate(model, before, metric).exp())
            assert f"probability {probability:.1%}" in page.inner_text("#summary")
            pushes = vl.logit_attribution(model, before, vl.exactly(word.ids[:1])).heads
            as_printed(on_the_heads(page), pushes.flatten())


def test_a_heads_map_is_transformers_own_attention(use, checkpoint, family, model, inputs):
    hf = AutoModelForImageTextToText.from_pretrained(checkpoint(family), attn_implementation="eager")
    eager = Plain(hf, AutoProcessor.from_pretrained(checkpoint(family)))
    patterns = hf(**eager.encode([picture(0, (140, 100))]), output_attentions=True).attentions
    percentages = 100 * torch.cat(patterns)[:, :, -1, inputs.image_index[0] >= 0].detach()

    @use
    def check(page):
        page.locator(".word").first.click()
        page.click(f"[data-head='{2 * model.cfg.n_heads + 1}']")
        assert page.is_checked("[value=attention]") and "layer 2, head 1" in page.inner_text("#summary")
        torch.testing.assert_close(on_the_picture(page), percentages[2, 1], atol=0.06, rtol=0)
        assert page.get_attribute("[data-layer='2']", "aria-pressed") == "true"
        page.select_option("#head-measure", "attention")
        torch.testing.assert_close(on_the_heads(page), percentages.sum(-1).flatten(), atol=0.06, rtol=0)

        page.locator(".cell").nth(1).click()
        page.locator(".cell").nth(7).click(modifiers=["Shift"])
        page.locator("figure svg").press("Shift+ArrowRight")
        regional = percentages[..., [1, 7, 8]].sum(-1).flatten()
        torch.testing.assert_close(on_the_heads(page), regional, atol=0.06, rtol=0)
        page.locator(".ranked").first.press("Enter")
        assert "layer {}, head {} looked".format(*divmod(int(regional.argmax()), 4)) in page.inner_text("#summary")
        assert f"3 chosen regions have {regional.max():.1f}%" in page.inner_text("#summary")


@pytest.mark.parametrize("through", [None, vl.Patchscope()], ids=["logit lens", "patchscope"])
def test_a_region_and_a_layer_lead_to_the_lens(use, model, inputs, through):
    lens = vl.logit_lens(model, inputs, where=at.image(), k=3, through=through)

    def check(page):
        page.select_option("#lens-method", label=lens.method)
        page.locator(".cell").nth(5).click()
        titles = page.locator("[data-layer='1'] .guess").evaluate_all("cells => cells.map(cell => cell.title)")
        assert list(map(last_number, titles)) == pytest.approx(100 * lens.probabilities[0, 1, 5], abs=0.06)
        assert inputs.rows[0].vocabulary.decode([int(lens.tokens[0, 1, 5, 0])]).strip() in titles[0]
        page.click("[data-layer='1']")
        torch.testing.assert_close(on_the_picture(page), 100 * lens.probabilities[0, 1, :, 0], atol=0.06, rtol=0)
        page.click("#back-to-word")
        assert "was begun" in page.inner_text("#lens-subject")

    use(check, lenses=[vl.Patchscope()])


def test_each_region_lies_on_its_own_pixels(use, inputs):
    @use
    def check(page):
        frame = page.locator("svg image").first.bounding_box()
        assert frame["width"] / frame["height"] == pytest.approx(1.4, abs=0.01)
        for cell in page.locator(".cell").all()[::5]:
            box = cell.bounding_box()
            x, y = box["x"] - frame["x"], box["y"] - frame["y"]
            corners = torch.tensor([x, y, x + box["width"], y + box["height"]]) * 140 / frame["width"]
            expected = inputs.boxes[0, int(cell.get_attribute("data-position"))]
            torch.testing.assert_close(corners, expected, atol=1, rtol=0)


def test_an_edited_run_stands_beside_the_plain_one(use, model, inputs):
    edit = vl.ablate(Site("z", heads=[(0, 1), (3, 0)]))
    with model.edited(edit):
        _, words = answer(model, inputs)
        edited = vl.saliency(model, inputs, metric=vl.answer_logprob(vl.exactly(words[0].ids))).scores

    def check(page):
        page.get_by_role("group", name="With the edit", exact=True).locator(".word").first.click()
        as_printed(on_the_picture(page, 1), edited[inputs.image_index >= 0])
        assert not torch.allclose(on_the_picture(page, 0), on_the_picture(page, 1), rtol=0.1)
        assert on_the_heads(page)[3 * model.cfg.n_heads] == 0
        assert page.inner_text("#summary").startswith("With the edit") and "ablate" in page.inner_text("#edit")

    use(check, edit=edit)


def test_the_keyboard_reaches_every_view_and_all_fits_a_laptop(use):
    @use
    def check(page):
        page.set_viewport_size(LAPTOP)
        assert "that supports it most is at the" in page.inner_text("#summary")
        size = page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
        assert size == list(LAPTOP.values())
        assert all(page.inner_text(legend).strip() for legend in ("#map-legend", "#head-legend", "#lens-legend"))
        assert not re.search(
            r"- (button|radio|combobox|img|application)( \[|:|\n)", page.locator("body").aria_snapshot()
        )
        page.locator(".word").first.click()
        changed = set()
        for _ in range(16):
            before = page.inner_text("main")
            page.keyboard.press("ArrowRight")
            if page.inner_text("main") == before:
                page.keyboard.press("ArrowLeft")
            if page.inner_text("main") != before:
                changed.add(
                    page.evaluate("document.activeElement.getAttribute('class') ?? document.activeElement.tagName")
                )
            page.keyboard.press("Tab")
        assert changed >= {"word", "svg", "head", "layer"}


def test_text_stays_text(use, model):
    def check(page):
        assert HOSTILE in page.text_content("#prompt")
        assert page.title() == "Why did the model say that?" and page.locator("b, img").count() == 0

    use(check, model.prepare(HOSTILE, picture(0), prefill=HOSTILE))


def test_a_small_page_keeps_the_most_telling_heads_and_says_so(browse, model, tmp_path):
    inputs = model.prepare(TEXT * 60, picture(0))
    whole = len(vl.explore(model, inputs, max_new_tokens=N_TOKENS).html)
    limit = whole + 20_000
    vl.explore(model, inputs, max_new_tokens=N_TOKENS, max_bytes=limit).save(tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < min(limit, whole)

    def check(page):
        kept = int(re.search(r"holds the maps of (\d+) of 16 heads", page.inner_text("#left-out"))[1])
        strongest = int(on_the_heads(page).abs().argmax())
        has_map = []
        for head in range(16):
            page.click(f"[data-head='{head}']")
            has_map.append("does not hold" not in page.inner_text("#summary"))
        assert sum(has_map) == kept > 0 and has_map[strongest]

    browse(tmp_path / "page.html", check)
    with pytest.raises(ValueError, match="raise `max_bytes`"):
        vl.explore(model, inputs, max_bytes=1000)


def every_view_and_mode(page):
    for view in range(page.locator("#view option").count()):
        if view:
            page.select_option("#view", str(view))
        for mode in ("attention", "lens", "plain", "saliency"):
            page.check(f"[value={mode}]")
            assert not re.search("NaN|undefined|null", page.locator("main").aria_snapshot())


@pytest.mark.parametrize("family", [*EVERY_PART, "idefics3"])
@pytest.mark.slow
def test_two_pictures_in_every_kind_of_model(use, model):
    inputs = model.prepare(TEXT, [picture(0), picture(1, (90, 200))], prefill=STEM)

    def check(page):
        every_view_and_mode(page)
        assert ("has no regions" in page.inner_text("#summary")) == bool(model.adapter.placeless)
        assert "Picture 2" in page.text_content("#view")

    use(check, inputs, edit=vl.add(Site("resid_post", layers=1), torch.ones(model.cfg.d_model)))


def test_a_video_has_a_view_for_each_step(use, model):
    def check(page):
        every_view_and_mode(page)
        assert page.locator("#view option").count() == 2

    use(check, model.prepare(TEXT, videos=[picture(n) for n in range(4)], prefill=STEM))


def test_a_notebook_shows_the_page_in_a_frame(browse, model, inputs, tmp_path):
    cell = vl.explore(model, inputs, max_new_tokens=N_TOKENS)._repr_html_()
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{cell}{cell}")

    def check(page):
        frame = page.frame_locator("iframe").last
        frame.locator("[data-head='0']").click()
        assert "layer 0, head 0" in frame.locator("#summary").inner_text()
        assert "head" not in page.frame_locator("iframe").first.locator("#summary").inner_text()

    browse(tmp_path / "notebook.html", check)


def test_the_command(vlmlens, browse, checkpoint, tmp_path):
    picture(0).save(tmp_path / "a.png")
    status, *_ = vlmlens(f"explore a.png red --out new/a.html --max-new-tokens 4 --model {checkpoint('llava')}")
    assert status == 0
    browse(tmp_path / "new" / "a.html", every_view_and_mode)
    status, _, errors = vlmlens("explore a.png red --out a.png")
    assert status == 1 and "ends in .html" in errors


def test_what_it_cannot_show_is_named(model, inputs):
    with pytest.raises(ValueError, match="one row with a picture"):
        vl.explore(model, model.prepare(TEXT))
    with model.edited(vl.ablate(Site("z"))), pytest.raises(ValueError, match="`edit=`"):
        vl.explore(model, inputs)


def test_the_map_that_is_drawn_is_the_heatmap(use, model, inputs):
    _, words = answer(model, inputs)
    heatmap = vl.saliency(model, inputs, metric=vl.answer_logprob(vl.exactly(words[0].ids))).heatmap()
    expected = torch.nn.functional.adaptive_avg_pool2d(heatmap[None], 48)[0].abs()

    @use
    def check(page):
        page.locator(".word").first.click()
        drawn = Image.open(urlopen(page.get_attribute(".heat", "href")))
        opacity = torch.tensor(np.array(drawn.getchannel("A"))).float()
        torch.testing.assert_close(opacity / opacity.max(), expected / expected.max(), atol=0.08, rtol=0)


@pytest.mark.parametrize("family", ["idefics3"])
def test_under_tiling_a_heads_attention_adds_up_and_its_text_can_be_read(use, model, inputs, monkeypatch):
    _, cache = model.run_with_cache(inputs, names_filter="blocks.1.attn.hook_pattern")
    attention = 100 * cache["blocks.1.attn.hook_pattern"][0, 2, -1]
    is_image = inputs.image_index[0] >= 0
    first, last = is_image.nonzero()[[0, -1], 0].tolist()

    @use
    def check(page):
        page.locator(".word").first.click()
        page.click(f"[data-head='{model.cfg.n_heads + 2}']")
        account = page.inner_text("#summary").partition("Its attention: ")[2]
        parts = {name: float(share) for name, share in re.findall(r"(\w[^,\d]*) ([\d.]+)%", account)}
        assert sum(parts.values()) == pytest.approx(100, abs=0.4)
        assert parts["markers inside the picture"] == pytest.approx(
            float(attention[first:last][~is_image[first:last]].sum()), abs=0.1
        )
        shown = page.locator("#prompt span").evaluate_all(
            "all => all.map(s => [s.dataset.share, s.style.backgroundColor])"
        )
        after = zip(shown[::-1], attention[last + 1 :].flip(0).tolist(), strict=False)
        assert all(text == (f"{share:.1f}%" if share >= 1 else "") for (text, _), share in after)
        assert len({color for text, color in shown if text}) > 2


def test_the_strongest_region_is_that_of_all_pictures(use, model):
    inputs = model.prepare(TEXT, [picture(0), picture(1)], prefill=STEM)
    (found,) = vl.answer_saliency(model, inputs, max_new_tokens=N_TOKENS, where=at.image())

    def check(page):
        for number, scores in enumerate(found.scores):
            page.locator(".word").nth(number).click()
            strongest = int(inputs.image_index[0, scores.argmax()])
            assert page.input_value("#view") == str(strongest)
            page.select_option("#view", str(1 - strongest))
            assert f"Picture {strongest + 1}" in page.inner_text("#summary") and not page.locator(".outline").count()
            as_printed(torch.tensor(last_number(page.inner_text("#summary"))), scores.max())

    use(check, inputs)


def test_a_region_among_very_many_shows_its_word_when_it_is_chosen(use, model, monkeypatch):
    monkeypatch.setattr(model.processor.image_processor.size, "longest_edge", 400**2)
    inputs = model.prepare(TEXT, picture(0, (400, 400)), prefill=STEM)

    def check(page):
        page.check("[value=lens]")
        assert page.locator(".cell").count() > 150 and "see its word" in page.inner_text("#marks")
        page.locator(".cell").nth(40).click()
        word = page.locator(".cell-word").text_content()
        assert f"“{word}”" in page.locator(".layer[aria-pressed=true] .guess").first.get_attribute("title")

    use(check, inputs)


def test_the_controls_agree_with_the_picture_after_going_back(use):
    @use
    def check(page):
        page.click("[data-layer='1']")
        page.locator(".word").first.click()
        assert page.is_checked("[value=saliency]") and "supports" in page.inner_text("#map-legend")
        page.check("[value=lens]")
        page.goto("data:text/html,elsewhere")
        page.go_back()
        assert page.is_checked("[value=lens]") == ("probability" in page.inner_text("#map-legend"))


@pytest.mark.parametrize("family", ["llava"])
def test_a_crop_an_empty_map_a_cut_answer_and_a_typed_marker_are_shown_for_what_they_are(use, model):
    marker = model.tokenizer.eos_token
    inputs = model.prepare(f"red {marker} blue", picture(0, (200, 100)), prefill=STEM)

    def check(page):
        assert "never saw it" in page.inner_text("#marks") and "M50 0H150V100H50Z" in page.locator(
            ".cropped"
        ).first.get_attribute("d")
        assert marker in page.inner_text("#prompt") and "cut off" in page.inner_text("#answers")
        page.get_by_role("group", name="With the edit", exact=True).locator(".word").first.click()
        assert "No region supports it" in page.inner_text("#summary")
        assert not page.locator("figure").last.locator(".outline").count()

    use(check, inputs, edit=vl.ablate(Site("embed", where=at.image())))


@pytest.mark.slow
def test_firefox_shows_the_same_numbers(model, inputs, tmp_path):
    vl.explore(model, inputs, max_new_tokens=N_TOKENS).save(tmp_path / "page.html")
    (found,) = vl.answer_saliency(model, inputs, max_new_tokens=N_TOKENS)
    is_image = inputs.image_index[0] >= 0
    _, cache = model.run_with_cache(inputs, names_filter="blocks.0.attn.hook_pattern")
    expected = {".word": found.scores[0], "[data-head='1']": 100 * cache["blocks.0.attn.hook_pattern"][0, 1, -1]}
    with opened_in_firefox(tmp_path / "page.html") as evaluate:
        assert evaluate("document.querySelector('.heat').getBoundingClientRect().width") > 100
        for button, values in expected.items():
            evaluate(f'document.querySelector("{button}").click() ?? 0')
            texts = evaluate("[...document.querySelectorAll('.cell')].map(cell => cell.textContent)")
            shown = torch.tensor(list(map(last_number, texts)))
            torch.testing.assert_close(shown, values[is_image], rtol=6e-3, atol=0.06 * ("%" in texts[0]) + 1e-5)
