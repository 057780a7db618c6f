"""Deploys two models, one from a file and one from code, and passes their URLs to another resource."""

import json
from pathlib import Path

import pulumi
from pulumi.dynamic import CreateResult, Resource, ResourceProvider, UpdateResult

from components.submission import Submission, SubmissionArgs
from submission.spec import GenerationParams, Spec


class AddressFileProvider(ResourceProvider):
    def create(self, props):
        Path(props["path"]).write_text(json.dumps(props["urls"], indent=2))
        return CreateResult(props["path"], props)

    def update(self, _id, _olds, news):
        return UpdateResult(self.create(news).outs)

    def delete(self, _id, props):
        Path(props["path"]).unlink(missing_ok=True)


class AddressFile(Resource):
    """A JSON file of URLs that stands in for your application's configuration, such as a ConfigMap."""

    def __init__(self, name, urls):
        super().__init__(AddressFileProvider(), name, {"path": f"{name}.json", "urls": urls})


chat = Submission("chat", SubmissionArgs.from_file("../smollm2.yaml"))

terse = Spec(
    model_repo="HuggingFaceTB/SmolLM2-135M-Instruct",
    generation_params=GenerationParams(temperature=0.3, best_of=2, max_output_tokens=24),
)
titles = Submission("titles", SubmissionArgs(spec=terse))

AddressFile("addresses", {"chat": chat.url, "titles": titles.url})
pulumi.export("chat_url", chat.url)
pulumi.export("chat_commit", chat.model_commit)
