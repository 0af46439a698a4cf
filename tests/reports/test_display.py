"""Summaries and reports as text, HTML and plots."""

import re
from xml.etree import ElementTree

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import jaxnet_init as jx
from examples.gpt import gpt
from tests.support import normals

matplotlib.use("agg")

X = normals(8, 4)


def report_of(spec):
    return jx.diagnose(spec, jx.init(spec, jax.random.key(0)), X)


def test_a_summary():
    head = jx.Tied(jx.Dense(8, 50, use_bias=False), "kernel", to="字/embedding", transpose=True)
    block = jx.Sequential(jx.Conv(8, 8, (3,), groups=2), jx.Activation("relu"))
    spec = jx.Sequential(
        jx.Frozen(jx.Embedding(50, 8, name="字")), jx.Repeat(block, 2, name="s"), head
    )
    lines = [
        re.split(r" {2,}", line)
        for line in str(jx.summary(spec, (2, 5), dtype="bfloat16")).split("\n")
    ]
    assert lines[2:] == [
        ["字", "Embedding in Frozen", "(2, 5, 8)"],
        ["", "embedding", "variance_scaling(1.0, 'fan_in', 'normal')", "(50, 8)", "8", "8", "400"],
        ["s/conv_0", "Conv in Repeat×2", "(2, 5, 8)"],
        ["", "kernel", "lecun_normal()", "(2, 3, 4, 8)", "12", "12", "192"],
        ["", "bias", "zeros", "(2, 8)", "16"],
        ["s/activation_0", "Activation('relu') in Repeat×2", "(2, 5, 8)"],
        ["dense_0", "Dense in Tied", "(2, 5, 50)"],
        ["", "kernel", "tied to 字/embedding", "(8, 50)", "0"],
        [""],
        ["608 parameters: 208 trainable, 400 frozen. 1,216 bytes (1.2 kB)."],
    ]
    header, _, wide, _, narrow = str(jx.summary(spec)).split("\n")[:5]
    assert header.index("type") == narrow.index("Conv") == wide.index("Embedding") + 1


def test_a_summary_of_any_spec_allocates_nothing(compiles):
    before = len(jax.live_arrays())
    assert jx.summary(gpt(50257, 1024, 1600, 25, 48, 0.1), (8, 1024)).trainable == 1_557_611_200
    assert jx.summary({"a": [jx.Param((2**40,))], "b": jx.BatchNorm(3)}).bytes == 2**42 + 48
    assert not compiles
    assert len(jax.live_arrays()) <= before


def test_long_reports_fold_around_the_fault():
    layer = jx.Dense(4, 4, kernel_init=jx.initializers.orthogonal())
    bad = jx.Dense(4, 4, kernel_init=jx.initializers.zeros, name="bad")
    report = report_of(jx.Sequential(jx.Repeat(layer, 100), bad, jx.Repeat(layer, 100)))
    lines = str(report).split("\n")
    assert [line for line in lines if "..." in line] == ["... 85 more rows"] * 2
    assert [line.split()[0] for line in lines if line.endswith("<--")] == ["bad"]
    assert "dense_0[50]" in report.text(fold=False)
    assert "bad/kernel" in report.text(fold=False, params=True)
    folded, whole, *_ = ElementTree.fromstring(report._repr_html_()).iter("tbody")
    assert (len(folded), len(whole)) == (33, 201)


def test_names_stay_text():
    name = '<img src=x onerror="a()">&amp; $\\bad{$ \x1b[31m\n'
    spec = jx.Sequential(
        jx.Dense(4, 4, kernel_init=jx.initializers.zeros, name=name), jx.Dense(4, 4)
    )
    for shown in (report_of(spec), jx.summary(spec)):
        page = ElementTree.fromstring(shown._repr_html_())
        assert not list(page.iter("img"))
        assert name[:-6] in "".join(page.itertext())
        assert "\x1b" not in str(shown)
    figure = report_of(spec).plot(label=name)
    figure.canvas.draw()
    pyplot.close(figure)


def test_several_reports_on_one_figure():
    gains = {"level": 1.0, "_falling": 0.1}
    layers = {k: jx.Dense(4, 4, kernel_init=jx.initializers.identity(v)) for k, v in gains.items()}
    figure = jx.plot_reports({k: report_of(jx.Repeat(layer, 6)) for k, layer in layers.items()})
    level, falling, _ = figure.axes[0].lines
    np.testing.assert_allclose(
        falling.get_ydata() / level.get_ydata(), 0.1 ** np.arange(1, 7), 1e-4
    )
    assert [t.get_text() for t in figure.legends[0].texts] == [
        "level",
        "_falling: vanishing",
    ]
    pyplot.close(figure)
    with pytest.raises(TypeError, match=r"pass \{label"):
        jx.plot_reports([1])
