"""Definitions and manifests, as people save them."""

import pytest

from broker.cli.documents import parse, read_documents
from broker.model.errors import FatalError
from tests.paths import SAMPLES

LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def contents(documents):
    return [document.content for document in documents]


@pytest.mark.parametrize("sample", ["definitions.json", "topology.yaml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_from_windows_read_the_same(tmp_path, sample, encoding):
    (tmp_path / "saved").write_text((SAMPLES / sample).read_text(), encoding, newline="\r\n")
    expected = contents(read_documents(str(SAMPLES / sample)))
    assert contents(read_documents(str(tmp_path / "saved"))) == expected


def test_empty_documents_are_skipped_and_lines_still_counted():
    documents = parse("---\n# Nothing.\n---\na: 1\n---\n---\n\ufeffb: 2\n---\n", "f")
    assert [(each.place, each.content) for each in documents] == [
        ("f, line 4", {"a": 1}),
        ("f, line 7", {"b": 2}),
    ]


def test_dates_times_and_keys_stay_text_and_anchors_work():
    text = "a: &a {on: 2024-01-31, 7: 12:30, n: 5}\nb: {<<: *a, n: 6}"
    assert parse(text, "f")[0].content["b"] == {"on": "2024-01-31", "7": "12:30", "n": 6}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("kind: Queue\nkind: Exchange", "f, line 2: .*'kind' appears twice; is a --- missing"),
        ('{"queues": [], "queues": []}', "'queues' appears twice"),
        ('{"queues": [\n{},]}', "f, line 2, column .: not valid JSON"),
        ('{"max-length": NaN}', "f: NaN is not a number"),
        ("max-length: .inf", "f, line 1: .* is not a number"),
        ("spec:\n\tname: q", "f, line 2: not valid YAML"),
        ("name: {{ .Values.name }}", "a template"),
        ("name: !!binary aGk=", "has no meaning here"),
        ("name: \x01", "special characters"),
        ("a: &a [*a]", "more than 1,000,000 values"),
        (LAUGHS, "more than 1,000,000 values"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_for_certain_is_refused(text, expected):
    with pytest.raises(FatalError, match=expected):
        parse(text, "f")


def test_a_file_with_nothing_in_it_is_an_error(tmp_path):
    (tmp_path / "f.yaml").write_text("---\n")
    with pytest.raises(FatalError, match="holds no definitions or manifests"):
        read_documents(str(tmp_path / "f.yaml"))
