"""Long loops show a bar in a terminal and in Jupyter, and nothing anywhere else."""

import contextlib
import os
import re
import sys
import termios
import threading
import time

import nbclient
import nbformat
import pytest
import tqdm

import jaxnet_init as jx
from jaxnet_init.base import progress as module
from jaxnet_init.base.progress import progress
from tests.support import ROOT, normals, peer

NET = jx.Sequential(jx.Dense(4, 4))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECONDS", 0)


def written_by(call, is_terminal=True):
    """What reaches a real terminal, or a real pipe, that stands for stderr."""
    reader, writer = os.openpty() if is_terminal else os.pipe()
    if is_terminal:
        termios.tcsetwinsize(writer, (24, 80))
    with open(writer, "w", encoding="utf-8") as stream, contextlib.redirect_stderr(stream):
        call()
        print("END", end="", file=stream, flush=True)
        text = b""
        while not text.endswith(b"END"):
            text += os.read(reader, 4096)
    os.close(reader)
    return text.decode().removesuffix("END")


def slow_loop():
    assert [time.sleep(0.15) or n for n in progress(range(3), "naps")] == [0, 1, 2]


def is_wiped(text):
    return bool(re.search(r"\r +\r$", text))


def test_a_terminal_shows_the_count_and_is_wiped(monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECONDS", 0.2)
    text = written_by(slow_loop)
    assert re.search(r"naps 100%.* 3/3", text)
    assert is_wiped(text)


def test_the_bar_shows_during_a_long_first_item(monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECONDS", 0.15)
    assert " 0/1" in written_by(lambda: [time.sleep(0.6) for _ in progress([0], "nap")])


def test_a_short_loop_shows_nothing_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECONDS", 60)
    monkeypatch.setattr(tqdm.std, "TqdmDefaultWriteLock", None)  # which starts `multiprocessing`
    threads = set(threading.enumerate())
    assert written_by(lambda: list(progress(range(100), "quick"))) == ""
    assert set(threading.enumerate()) <= threads


def test_a_log_gets_nothing(impatient, capfd, monkeypatch):
    assert written_by(slow_loop, is_terminal=False) == ""
    monkeypatch.setattr(sys, "stderr", None)
    assert list(progress("ab", "letters")) == ["a", "b"]
    assert capfd.readouterr() == ("", "")


def test_an_error_wipes_the_bar_before_it_is_shown(impatient):
    errors = []

    def failing():
        with pytest.raises(ZeroDivisionError) as caught:
            [1 / n for n in progress([1, 0], "inverses")]
        errors.append(caught)  # as a debugger keeps it

    assert is_wiped(written_by(failing))


def test_long_calls_name_their_steps(impatient, key):
    params, x = jx.init(NET, key), normals(3, 4)
    assert "export" in written_by(lambda: jx.export(NET, params, layout="torch"))
    assert "compare: running" in written_by(lambda: jx.compare(NET, params, (NET, params), x))
    loaded = jx.Pretrained(NET, params, layout="flax")
    assert "init: loading" in written_by(lambda: jx.init(loaded, key))
    assert written_by(lambda: jx.init(NET, key)) == ""
    assert "lsuv" in written_by(lambda: jx.lsuv(NET, params, x))
    assert "diagnose" in written_by(lambda: jx.diagnose(NET, params, x))
    linear = peer("torch").nn.Linear(4, 4)
    assert "port: matching" in written_by(lambda: jx.port(NET, linear, x))


@pytest.mark.slow
def test_jupyter_shows_it_as_ordinary_output():
    code = f"""
import runpy, time
progress = runpy.run_path({str(ROOT / "jaxnet_init/base/progress.py")!r})["progress"]
for _ in progress(range(2), "naps"):
    time.sleep(0.7)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    outputs = nbclient.execute(notebook).cells[0].outputs
    assert {output.name for output in outputs} == {"stdout"}
    assert "2/2" in "".join(output.text for output in outputs)
