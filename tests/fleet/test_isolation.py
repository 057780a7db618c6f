"""An error that no one foresaw ends one submission's work, without a traceback."""

import json

import pytest
from typer.testing import CliRunner

from checks import preflight
from cli.batch import run_all
from cli.main import app
from tests.support.checkpoints import tiny_checkpoint


def test_in_a_batch():
    results = run_all({"bad": lambda _: [][0], "good": lambda _: {"done": True}}, parallel=1)
    assert results["good"] == {"done": True}
    assert "did not foresee this: IndexError" in str(results["bad"])


@pytest.mark.parametrize("command", ["preview", "check"])
def test_in_a_checkpoint_that_many_files_share(command, tmp_path, monkeypatch):
    good, inspect, asked = tiny_checkpoint(tmp_path / "good"), preflight.inspect_model, []
    bad = tiny_checkpoint(tmp_path / "bad", seed=1)
    (tmp_path / "s").mkdir()
    for number, model in enumerate([bad, good] * 3):
        (tmp_path / "s" / f"{number}.yaml").write_text(f"model_repo: {model}\nsubmission_id: m{number}_v1")

    def stumbling(source, *arguments, **options):
        asked.append(source)
        if source == str(bad):
            raise MemoryError
        return inspect(source, *arguments, **options)

    monkeypatch.setattr(preflight, "inspect_model", stumbling)
    variables = {"SLIPWAY_HOME": str(tmp_path / "home"), "SLIPWAY_CACHE": str(tmp_path / "cache")}
    path = tmp_path / ("s" if command == "preview" else "s/0.yaml")
    result = CliRunner().invoke(app, [command, str(path), "--json"], env=variables, catch_exceptions=False)
    assert result.exit_code == 1 and "MemoryError" in result.stdout
    if command == "preview":
        assert [each["outcome"] for each in json.loads(result.stdout)] == ["failed", "new"] * 3
        assert sorted(asked) == [str(bad), str(good)], "each model is inspected once"
