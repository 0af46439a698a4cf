"""Each notebook runs, with its own assertions, and is saved with its outputs."""

import nbclient
import nbformat
import pytest

from tests.support import ROOT, peer

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    if any("transformers" in cell.source for cell in notebook.cells):
        peer("transformers")
    saved = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in saved)
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in saved)
    nbclient.execute(notebook, cwd=path.parent)
