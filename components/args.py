"""The arguments of a `Submission`."""

import os
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import pulumi

from components.runtime import without_traceback
from stack_state.records import SubmissionRecord
from submission.errors import RefusedError
from submission.platform import Platform
from submission.spec import Spec


@dataclass(frozen=True)
class SubmissionArgs:
    """Give one of `spec`, `file` and `from_record`. Preflight comes before any resource, so none may be an Output."""

    # A record that the caller supplies, deployed with no preflight. The program must then export `record` itself.
    recorded: SubmissionRecord | None = None
    # Default: HF_TOKEN.
    hf_token: str | None = field(default=None, repr=False)
    _: KW_ONLY
    spec: Spec | None = None
    file: Path | None = None
    # Deploys the spec and settings of this stack's own last good update again.
    from_record: bool = False
    # Settings, or their file. Default: SLIPWAY_PLATFORM, else this machine.
    platform: Platform | Path | None = None
    # Default: the spec's, else the component's name.
    submission_id: str | None = None
    # Default: SLIPWAY_API_KEY, else the key that is deployed. The string "none" removes the key.
    api_key: str | None = field(default=None, repr=False)
    # False removes the endpoint, and keeps the artifacts.
    active: bool = True
    # Resolves the models' revisions again, instead of keeping the pinned commits.
    update_source: bool = False
    # With `from_record` and not `active`: marks the submission as expired now, so inactive until its file changes.
    expires: bool = False
    # Deploys a submission that was destroyed as expired, though its file is unchanged.
    revives: bool = False

    @classmethod
    def from_file(
        cls,
        file: str | os.PathLike[str],
        platform: Platform | str | os.PathLike[str] | None = None,
        *,
        submission_id: str | None = None,
        hf_token: str | None = None,
        api_key: str | None = None,
        active: bool = True,
        update_source: bool = False,
    ) -> "SubmissionArgs":
        return cls(
            file=Path(file),
            platform=platform if platform is None or isinstance(platform, Platform) else Path(platform),
            submission_id=submission_id,
            hf_token=hf_token,
            api_key=api_key,
            active=active,
            update_source=update_source,
        )

    @classmethod
    @without_traceback()
    def from_config(cls, config: pulumi.Config) -> "SubmissionArgs":
        """Reads the stack's config keys. The stack's name is the submission id."""
        file, platform, from_record = config.get("submission"), config.get("platform"), config.get_bool("fromRecord")
        if not (file or from_record):
            # Pulumi reads a missing stack file as empty config, and an empty program would delete everything.
            raise RefusedError(
                f"The stack {pulumi.get_stack()} has no submission in its config. "
                "Run `pulumi config set submission FILE`."
            )
        return cls(
            file=Path(file) if file and not from_record else None,
            from_record=bool(from_record),
            platform=Path(platform) if platform else None,
            submission_id=pulumi.get_stack(),
            hf_token=pulumi.runtime.get_config(config.full_key("hfToken")),
            api_key=pulumi.runtime.get_config(config.full_key("apiKey")),
            active=config.get_bool("active") is not False,
            expires=bool(config.get_bool("expires")),
            revives=bool(config.get_bool("revives")),
            update_source=bool(config.get_bool("updateSource")),
        )
