import json

import pytest
from pydantic import ValidationError

from submission.platform import Platform
from submission.reading import read_platform
from submission.settings.gate import Gate
from tests.support.gates import TINY_GATE

LINE = json.dumps({"chat_history": [{"sender": "User", "message": "café\u2028two"}]}, ensure_ascii=False)


def gate_from_file(folder, data):
    (folder / "chats.jsonl").write_bytes(data)
    return Platform.model_validate({"gate": {"conversations": "chats.jsonl"}}, context={"beside": folder}).gate


def test_cluster_defaults():
    cluster = {"target": "kubernetes", "namespace": "n", "image": "i", "models_bucket": "aaa", "rewards_bucket": "bbb"}
    gate = Platform.model_validate(cluster).gate
    assert (gate.requests, gate.concurrency, gate.timeout, gate.allowed_errors, gate.attempts) == (20, 1, 12, 0, 3)
    assert gate.latency == {"p90": 5}


def test_local_defaults_lie_under_the_operators_settings():
    gate = Platform.model_validate({"gate": {"latency": {"p99.90": 9, "p50": 2}}}).gate
    assert list(gate.latency.items()) == [("p50", 2), ("p99.9", 9)]
    assert gate.timeout > Gate().timeout


def test_concurrency_alone_is_enough_to_set(tmp_path):
    (tmp_path / "platform.yaml").write_text("gate: {concurrency: 8, max_perplexity: null}")
    gate = read_platform(tmp_path / "platform.yaml").gate
    assert (gate.requests, gate.max_perplexity) == (8, None)
    assert Gate(concurrency=32).requests == 32


def test_null_turns_a_rule_off_and_survives_a_dump():
    gate = Gate.model_validate(TINY_GATE | {"latency": None})
    assert (gate.latency, gate.max_perplexity, gate.max_degenerate_rate) == ({}, None, None)
    assert Gate.model_validate_json(gate.model_dump_json()) == gate


@pytest.mark.parametrize(
    ("rate", "requests", "allowed"), [(0.05, 20, 1), (0.04, 20, 0), (0.29, 100, 29), (1 - 1e-9, 2, 1)]
)
def test_allowed_errors(rate, requests, allowed):
    assert Gate(max_error_rate=rate, requests=requests).allowed_errors == allowed


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"latency": {"p999": 1}}, "like p50, p99.9"),
        ({"latency": {"p0": 1}}, "'p0'"),
        ({"latency": {90: 1}}, "the key 90"),
        ({"latency": {"p50": 1, "p50.0": 2}}, "twice"),
        ({"latency": {"p50": 0}}, "greater than 0"),
        ({"latency": {"p50": True}}, "must be a number"),
        ({"latency": 5}, "seconds for each percentile"),
        ({"rate": 2, "concurrency": 4}, "both rate and concurrency"),
        ({"concurrency": "many"}, "valid integer"),
        ({"requests": 0}, "greater than or equal to 1"),
        ({"timeout": float("inf")}, "timeout"),
        ({"max_error_rate": 5}, "less than 1"),
        ({"conversations": []}, "at least 1"),
        ({"conversations": "a\0b"}, "path of a JSON Lines file"),
        ({"conversations": "no-such-file.jsonl"}, "no-such-file.jsonl"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(ValidationError, match=words):
        Gate.model_validate(settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_gate_holds_its_conversations_and_no_path(tmp_path, encoding):
    gate = gate_from_file(tmp_path, f"{LINE}\r\n\r\n{LINE}".encode(encoding))
    (tmp_path / "chats.jsonl").unlink()
    assert [conversation.chat_history[0].message for conversation in gate.conversations] == ["café\u2028two"] * 2
    assert "chats.jsonl" not in gate.model_dump_json()
    assert Gate.model_validate_json(gate.model_dump_json()) == gate


def test_bad_conversations_are_named_by_line(tmp_path):
    lines = [LINE, "{oops", "", '{"chat_history": [{"sender": "a"}]}', "[]", '{"history": []}', *["[" * 9999] * 3]
    with pytest.raises(ValidationError) as caught:
        gate_from_file(tmp_path, "\n".join(lines).encode())
    message = caught.value.errors()[0]["msg"]
    for words in ("line 2: not JSON", "line 4: chat_history.0.message", "line 5: not a JSON object", "and 2 more"):
        assert words in message
    assert "line 6: 'history' is not one of memory, prompt, chat_history" in message
    with pytest.raises(ValidationError, match="holds no conversation"):
        gate_from_file(tmp_path, b"\n\n")


MESSAGES = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "Sam"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "The answer, which is not sent."},
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"messages": MESSAGES, "model": "other"}) + "\n",
        json.dumps({"messages": MESSAGES}, indent=2),
        json.dumps([{"messages": MESSAGES}], indent=2),
        json.dumps(MESSAGES),
    ],
    ids=["line", "object", "array", "bare messages"],
)
def test_openais_messages_are_a_conversation_up_to_the_users_last_word(tmp_path, text):
    [chat] = gate_from_file(tmp_path, text.encode()).conversations
    assert (chat.memory, chat.user_name) == ("Be kind.", "Sam")
    turns = [(turn.sender, turn.message) for turn in chat.chat_history]
    assert turns == [("Sam", "Hi"), (chat.bot_name, "Hello."), ("Sam", "Why?")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"[\n{LINE},\n]", "is not a JSON array: trailing comma at line 3"),
        (
            f'[{LINE}, {{"messages": [{{"role": "system", "content": "x"}}]}}]',
            "item 2: messages has no user message",
        ),
        ('{"messages": [{"role": "human", "content": "x"}]}', "line 1: messages.0.role"),
        ("[]", "holds no conversation"),
    ],
)
def test_a_bad_array_or_message_is_named_by_its_place(tmp_path, text, words):
    with pytest.raises(ValidationError, match=words):
        gate_from_file(tmp_path, text.encode())


def test_rules_that_are_off_stay_off_once_stored():
    gate = Gate.model_validate_json(Gate(max_reply_bits=None, round_trip=False).model_dump_json())
    assert (
        gate.quality_budget("max_reply_bits"),
        gate.quality_budget("round_trip"),
        gate.quality_budget("max_leak_rate"),
    ) == (None, None, 0.4)
