import nbformat
import pytest

from topk.lab.reporting import figures, records


@pytest.fixture
def read_notebook(monkeypatch):
    """Capture displayed outputs; return a function that reads them back from notebook JSON."""
    cell = nbformat.v4.new_code_cell()

    def capture_output(html, metadata=None):
        data = {"text/html": html.data}
        cell.outputs.append(nbformat.v4.new_output("display_data", data, metadata=metadata or {}))

    for module in figures, records:
        monkeypatch.setattr(module, "display", capture_output)
    return lambda: nbformat.reads(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])), 4)
