import numpy as np
import pytest
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, picture
from vlmlens import at, plots
from vlmlens.analysis import proportion

MARKUP = '<b>bold</b><img src=x onerror="window.hacked=1">'


@pytest.mark.parametrize(
    ("family", "panels"), [("llava", 1), ("qwen2_5_vl", 1), ("idefics3", 2), ("llava_next", 2), ("llava_onevision", 2)]
)
def test_an_overlay_puts_each_value_on_its_cell(model, panels):
    inputs = model.prepare([TEXT * 9, TEXT], [picture(0, (400, 400)), picture(1, (190, 100))])
    figure = plots.overlay(inputs, inputs.select(at.box(100, 30, 102, 32))[1], row=1)
    assert len(figure.data) == panels
    assert plots.overlay(inputs, inputs.select(at.box(100, 30, 102, 32)), row=1).to_json() == figure.to_json()
    cells = inputs.boxes[1][inputs.select(at.box(100, 30, 102, 32))[1]]
    for trace in figure.data:
        assert trace.z[trace.y.searchsorted(31) - 1, trace.x.searchsorted(101) - 1] == 1
        rows, columns = np.nonzero(trace.z == 1)
        assert (
            cells[:, 0].min() - 0.01 <= trace.x[columns].min() and trace.y[rows + 1].max() <= cells[:, 3].max() + 0.01
        )


def test_a_position_map_groups_the_image_and_centres_on_zero(model):
    base, source = (model.prepare(TEXT, picture(n), prefill=STEM) for n in (1, 2))
    sweep = vl.patch_sweep(model, base, source, "resid_pre", by_position=True, metric=vl.logit_diff("red", "blue"))
    figure, image = plots.sweep_map(sweep, inputs=base), base.select(at.image())[0]
    line = figure.layout.yaxis.ticktext.index(f"image 0 (sum of {image.sum()})")
    assert np.allclose(figure.data[0].z[line], sweep.mean[:, image].sum(1), atol=1e-6)
    assert figure.layout.coloraxis.cmin == -figure.layout.coloraxis.cmax


def test_every_figure_draws_and_markup_stays_text(model, browse, tmp_path):
    inputs, values = model.prepare(MARKUP, picture(0)), torch.linspace(-1, 1, 16).view(4, 4)
    rate = vl.analysis.proportion([True, False])
    figures = [
        plots.head_map(values, title=MARKUP),
        plots.stage_map({MARKUP: values}),
        plots.sweep_map(
            vl.ablation_sweep(model, inputs, "mlp_out", where={MARKUP: at.last}, metric=vl.kl_divergence())
        ),
        plots.overlay(inputs, torch.rand(inputs.shape[1]), title=MARKUP),
        plots.lens_overlay(vl.logit_lens(model, inputs, where=at.image()), title=MARKUP),
        plots.curves({MARKUP: vl.analysis.bootstrap(values)}),
        plots.bars({MARKUP: {"a": rate}}),
        plots.scatter(values.view(2, 4, 2), [MARKUP, "b"] * 2),
    ]
    parts = [figure.to_html(full_html=False, include_plotlyjs=not n) for n, figure in enumerate(figures)]
    (tmp_path / "figures.html").write_text("<meta charset=utf-8>" + "".join(parts))

    def check(page):
        page.wait_for_function(
            f"document.querySelectorAll('.js-plotly-plot .cartesianlayer .subplot').length >= {len(figures)}"
        )
        for plot in page.query_selector_all(".js-plotly-plot"):
            assert MARKUP in plot.text_content()
        assert page.evaluate("window.hacked") is None

    browse(tmp_path / "figures.html", check)


def test_bars_take_single_estimates_and_stored_cells():
    figure = plots.bars({"fresh": proportion([True, False]), "stored": {"mean": 0.25, "low": 0, "high": 1, "n": 4}})
    assert [(bar.name, bar.y) for bar in figure.data] == [("fresh", (0.5,)), ("stored", (0.25,))]
