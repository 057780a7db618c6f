import re

from submission.errors import ERRORS, error_with_code


def test_the_manual_lists_every_code_with_its_exit_status_and_whether_to_retry(root):
    rows = re.findall(r"^\| `(\w+)` \| (\d) \| (yes|no) \|", (root / "docs/errors.md").read_text(), re.MULTILINE)
    documented = {code: (int(status), retry == "yes") for code, status, retry in rows}
    assert documented == {code: (error.exit_code, error.retryable) for code, error in ERRORS.items()}


def test_a_code_from_a_later_release_is_a_plain_failure():
    assert error_with_code("unheard_of", "text").as_json() == {"error": "text", "code": "failed", "retryable": True}
