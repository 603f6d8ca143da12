"""A stop in the real IPython, which a notebook's kernel runs."""

import pytest

shells = pytest.importorskip("IPython.core.interactiveshell")


def test_a_cell_that_is_stopped_shows_the_finding_first(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell, shown = shells.InteractiveShell(), []
    # A kernel overrides this method, to send the lines to the browser.
    shell._showtraceback = lambda kind, error, lines: shown.extend(lines)
    try:
        shell.run_cell("from tests import kit; import trainguard")
        result = shell.run_cell("kit.trainer(trainguard.TrainGuard(), learning_rate=0.0).train()")
    finally:
        shell.restore_sys_module_state()
    assert not result.success and "error[learning-rate-zero]" in shown[2] and "trainer.py" not in "".join(shown)
