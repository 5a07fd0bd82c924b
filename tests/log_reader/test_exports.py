"""Logs as log services export them."""

import io
import json
import tracemalloc

import pytest

from fsm_tooluse.replay import read_calls
from tests.log_reader.sample_logs import (
    EXPORTS,
    create_entries,
    encode_csv,
    generate_failure_line,
    generate_log_lines,
    read_lines,
)


def read_text(path, text):
    path.write_bytes(text.encode())
    return read_calls(path)


@pytest.mark.parametrize("file_name", EXPORTS)
@pytest.mark.parametrize("log_format", ["bare", "standard", "json", "colors", "logfmt"])
def test_export_yields_same_calls_as_its_lines(tmp_path, file_name, log_format):
    lines = generate_log_lines(log_format)
    expected = read_lines(tmp_path / "app.log", ["GET / 200", *lines])
    actual = read_text(tmp_path / file_name, EXPORTS[file_name](["GET / 200", *lines]))
    assert actual == expected


@pytest.mark.parametrize("file_name", ["indented_array.json", "kibana.csv"])
def test_entry_longer_than_one_chunk_is_read(tmp_path, file_name):
    text = "é " * 100_000
    content = EXPORTS[file_name]([generate_failure_line("bare", text)])
    (call,) = read_text(tmp_path / file_name, content).calls
    assert call.arguments["text"] == text


def encode_otlp_value(value):
    if isinstance(value, dict):
        pairs = [{"key": key, "value": encode_otlp_value(item)} for key, item in value.items()]
        return {"kvlistValue": {"values": pairs}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(encode_otlp_value, value))}}
    if type(value) is int:
        return {"intValue": str(value)}
    return {{str: "stringValue", float: "doubleValue", bool: "boolValue"}[type(value)]: value}


def test_otlp_attributes_are_event_fields(tmp_path):
    lines = generate_log_lines("json")
    records = []
    for fields in map(json.loads, lines):
        body = encode_otlp_value(fields.pop("event"))
        attributes = encode_otlp_value(fields)["kvlistValue"]["values"]
        records.append({"body": body, "attributes": attributes})
    content = json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]})
    assert read_text(tmp_path / "otlp.json", content) == read_lines(tmp_path / "app.log", lines)


def test_csv_columns_are_event_fields(tmp_path):
    line = generate_failure_line("json")
    fields = json.loads(line)
    actual = read_text(tmp_path / "fields.csv", encode_csv([fields, fields.values()]))
    assert actual == read_lines(tmp_path / "app.log", [line])


def test_csv_without_message_column_is_reported(tmp_path):
    content = encode_csv([["time", "body"], ["1", generate_failure_line("bare")]])
    with pytest.raises(ValueError, match=r"export\.csv, line 1: .* no header row with a `message`"):
        read_text(tmp_path / "export.csv", content)


def test_truncated_array_yields_complete_entries_and_location(tmp_path):
    lines = generate_log_lines("bare")
    log = read_text(tmp_path / "cut.json", json.dumps(create_entries(lines), indent=2)[:-30])
    assert log.events == len(lines) - 1
    (problem,) = log.problems
    assert f"cut.json, line {4 * len(lines) - 2}: the JSON cannot be read" in problem


def test_invalid_entry_does_not_hide_rest_of_batch(tmp_path):
    first, *rest = generate_log_lines("bare")
    content = EXPORTS["filter_log_events.json"]([first[:70], *rest])
    log = read_text(tmp_path / "events.json", content)
    assert (log.events, log.unreadable) == (len(rest), 1)


def test_message_omitted_by_journalctl_is_reported(tmp_path):
    with pytest.raises(ValueError, match="--all"):
        read_text(tmp_path / "journald.json", '{"__CURSOR":"s=1","MESSAGE":null}\n')


@pytest.mark.integration
def test_array_is_streamed(tmp_path):
    path = tmp_path / "array.json"
    path.write_text(EXPORTS["array.json"](["x" * 2000] * 10_000 + generate_log_lines("bare")))
    tracemalloc.start()
    try:
        assert len(read_calls(path).calls) == 2
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_export_piped_in_small_writes_is_read(monkeypatch):
    class SlowPipe(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:2])

    content = EXPORTS["indented_array.json"](generate_log_lines("bare")).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(SlowPipe(content))))
    assert len(read_calls("-").calls) == 2
