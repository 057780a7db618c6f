"""The example, from the real Hub through the real engine, MinIO, quantizer and predictor, under the default gate."""

import json
import os
import re
from unittest.mock import patch

import boto3
import pytest
import requests

from tests.support.slipway import PULUMI_FAILED, Slipway, ask

OUTPUTS = {"submission_id", "url", "engine", "model_uri", "reward_uri", "model_commit", "revision", "stress", "timings"}
STACK = "huggingfacetb-smollm2-13_4735_v1"


@pytest.mark.slow
def test_plain_pulumi_and_the_command_do_the_same_job(tmp_path, root):
    example = root / "examples" / "smollm2.yaml"
    with Slipway(tmp_path) as slipway:
        del slipway.environment["SLIPWAY_PLATFORM"]
        slipway.pulumi("stack", "init", STACK)
        assert "no submission in its config" in slipway.pulumi("preview", code=PULUMI_FAILED).text
        slipway.pulumi("config", "set", "submission", example)

        assert "135M parameters" in slipway.pulumi("preview").text
        assert slipway.processes() == []
        assert not (slipway.home.s3 / "data").exists()
        assert not slipway.home.journal.exists()

        assert "stress check passed" in slipway.pulumi("up", "--yes", "--skip-preview").text
        outputs = json.loads(slipway.pulumi("stack", "output", "--json").stdout)
        assert re.fullmatch("[0-9a-f]{40}", outputs["model_commit"])
        assert list(outputs["stress"]["percentiles"]) and outputs["stress"]["failures"] == 0
        prediction = ask(outputs["url"]).json()["predictions"][0]
        assert prediction["model_input"].startswith("<|im_start|>system\n")
        assert re.search(r"[A-Za-z]{3}", prediction["model_output"])
        assert "slipway-manifest.json" in listed_with(slipway.json("env"), outputs["model_uri"])

        slipway.pulumi("up", "--yes", "--skip-preview", "--refresh", "--expect-no-changes")
        assert slipway.json("status", STACK)["status"] == "deployed"
        again = slipway.json("up", example)
        assert set(again) == OUTPUTS
        assert (again["url"], again["timings"]) == (outputs["url"], outputs["timings"])

        slipway.pulumi("destroy", "--yes", "--skip-preview")
        slipway.assert_nothing_left()
        assert [row["status"] for row in slipway.json("ls")] == ["torndown"]


@pytest.mark.slow
def test_a_one_line_file_gets_the_models_own_prompt_and_whole_replies(tmp_path):
    from transformers import AutoTokenizer

    repo, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "List three colours, one on each line."
    messages = [{"role": "user", "content": question}]
    with Slipway(tmp_path) as slipway:
        del slipway.environment["SLIPWAY_PLATFORM"]
        (file := tmp_path / "model.yaml").write_text(f"model_repo: {repo}\n")
        assert "Prompt: the model's own chat template; no stop words" in slipway.run("check", file).stdout
        instance = {"chat_history": [{"sender": "User", "message": question}]}
        body = {"instances": [instance], "parameters": {"temperature": 0}}
        (prediction,) = requests.post(slipway.json("up", file)["url"], json=body, timeout=300).json()["predictions"]
        slipway.run("destroy", STACK)
    expected = AutoTokenizer.from_pretrained(repo).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert prediction["model_input"] == expected
    assert "\n" in prediction["model_output"].strip()


def listed_with(variables, uri):
    """As `aws s3 ls` would, from the exported variables alone."""
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    with patch.dict(os.environ, variables):
        listing = boto3.Session().client("s3").list_objects_v2(Bucket=bucket, Prefix=prefix)
    return [item["Key"].removeprefix(prefix) for item in listing["Contents"]]
