"""Data files as people save them: the same records as from clean ones, or an error with file, line and cause."""

import csv
import io
import json

import pytest

from qwen_gdn.data.records import Chat, Pair, Text, read_records

PAIRS = [('Say "hi", twice; café', "hi\nhi"), ("2 + 2\tis", "4"), ("NA", "null \u2028 日本語")]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def objects(keys=("prompt", "completion")):
    return [dict(zip(keys, pair, strict=True)) for pair in PAIRS]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record._replace(place="") for record in read_records(path)]


FILES = {
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "headers.csv": table(header=(" Prompt", "COMPLETION ")),
    "spaced.csv": table(delimiter="~", quoting=csv.QUOTE_ALL).replace("~", ", "),
    "titled.csv": "sep=;\nMy data\n\n" + table(delimiter=";"),
    "blank-rows.csv": table([PAIRS[0], (), ("", ""), *PAIRS[1:], ()]),
    "more-columns.csv": table([(n, b, a, "") for n, (a, b) in enumerate(PAIRS)], ("", "completion", "prompt", "")),
    "joined.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "lines.jsonl": lines(objects()),
    "blank-lines.jsonl": "\n" + lines(objects()).replace("}\n", "}\n \n"),
    "joined.jsonl": lines(objects()[:1]) + "\ufeff" + lines(objects()[1:]),
    "keys.jsonl": lines(objects(("Prompt", "COMPLETION"))),
    "list.json": json.dumps(objects(), indent=2),
    "list.jsonl": json.dumps(objects()),
    "lines.json": lines(objects()),
}


@pytest.mark.parametrize("name", FILES)
def test_untidy_files_give_the_clean_records(name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            content = FILES[name].replace("\n", newline).encode(encoding)
            assert read(tmp_path, name, content) == [Pair("", *pair) for pair in PAIRS], (encoding, newline)


def test_plain_text_is_one_record(tmp_path):
    assert read(tmp_path, "a.txt", "\r\nOne\r\n\r\nTwo é\r\n".encode("utf-16")) == [Text("", "One\n\nTwo é")]


def test_a_single_column_needs_no_delimiter(tmp_path):
    assert read(tmp_path, "a.csv", "Text\nyes, and no\n007\n") == [Text("", "yes, and no"), Text("", "007")]


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_record_is_not_taken_for_the_header(delimiter, tmp_path):
    pairs = [("Name three kinds", "audio, text, image"), ("Count", "one, two, three")]
    assert read(tmp_path, "a.csv", table(pairs, delimiter=delimiter)) == [Pair("", *pair) for pair in pairs]


def test_every_way_to_write_a_chat(tmp_path):
    want = [Chat("", CHAT)]
    assert read(tmp_path, "a.csv", table([[json.dumps(CHAT)]], ["messages"])) == want
    untidy = [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}, CHAT[1] | {"tool_calls": None}]
    assert read(tmp_path, "a.jsonl", lines([{"prompt": "Hi", "messages": untidy}])) == want
    assert read(tmp_path, "a.jsonl", lines([{"prompt": CHAT[:1], "completion": "Hello"}])) == [Chat("", CHAT, None, 1)]


def calling(**arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def test_arguments_of_a_tool_call_may_be_a_string(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    record = {"messages": [CHAT[0], call], "tools": [{"name": "f"}]}
    assert read(tmp_path, "a.json", json.dumps(record)) == [Chat("", [CHAT[0], calling(a=1)], [{"name": "f"}])]


def test_parquet_adds_no_fields_and_names_its_rows(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path, chats = tmp_path / "a.parquet", [[CHAT[0], calling(a=1)], [CHAT[0], calling(b="x")]]
    parquet.write_table(pyarrow.table({"Messages": chats}), path)
    assert read_records(path) == [Chat(f"{path}, row {number}", chat) for number, chat in enumerate(chats, 1)]
    with pytest.raises(ValueError, match=r"cut\.parquet is not a whole Parquet file"):
        read(tmp_path, "cut.parquet", path.read_bytes()[:-20])


GOOD = '{"text": "a"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"text": "b\n{"text": "c"}', "line 3: not valid JSON"),
        ("a.jsonl", GOOD + "{'text': 'b'}", "line 3: not valid JSON"),
        ("a.jsonl", GOOD + '"b"', "line 3: found .* must be an object"),
        ("a.jsonl", GOOD + '{"body": "b"}', "line 3: found body, but a record needs text"),
        ("a.jsonl", GOOD + '{"text": ["b"]}', "line 3: text is .* must be a string"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 3: half of a surrogate pair"),
        ("a.jsonl", GOOD + '{"text": "b", "Text": "c"}', "line 3: text is there twice"),
        ("a.jsonl", GOOD + '{"prompt": "b", "completion": null}', "line 3: completion is empty"),
        ("a.jsonl", GOOD + '{"question": "b", "completion": "c"}', "line 3: a completion without a prompt"),
        ("a.jsonl", GOOD + lines([{"messages": CHAT[:1]}]), "line 3: the chat has no assistant's turn"),
        ("a.jsonl", lines([{"messages": [{"from": "human", "value": "a"}]}]), "line 1: message 1 has from, value"),
        ("a.jsonl", lines([{"messages": [{"role": "bot", "content": "a"}]}]), "line 1: message 1 has the role 'bot'"),
        ("a.jsonl", lines([{"messages": [{"role": "user", "content": [{"image": "a"}]}]}]), "line 1: .* not text"),
        ("a.json", '[\n{"text": "a"},\n{"txt": "b"}\n]', "line 3: found txt"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: the list never ends"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 fields, but the header has 2"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: broken quoting"),
        ("a.csv", "prompt,completion\na,b\nc\n", "line 3: completion is empty"),
        ("a.csv", "question,answer\na,b\n", "line 1: 'question,answer' is not a known header"),
        ("a.csv", "id,kind,body\n1,text,a\n2,text,b\n", "line 1: 'id,kind,body' is not a known header"),
        ("a.csv", "prompt,completion\na,b\n,c\n", "line 3: prompt is empty"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "line 1: text is .* orient='records'"),
        ("a.jsonl", lines([{"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}]), "line 1: the chat has no assistant's"),
        ("a.jsonl", lines([{"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}]), "line 1: message 2 has the weight"),
        ("a.csv", "text,text\na,b\n", "line 2: the header has 'text' twice"),
        ("a.csv", "text\na\ncafé\n".encode("cp1252"), "line 3: byte 0xe9 is not valid UTF-8"),
        ("a.txt", b"some text\n\0\0", "line 2: a zero byte"),
        ("a.txt", " \n", "has nothing to train on"),
        ("a.csv", "text\n", "has nothing to train on"),
        ("a.xlsx", "", "is not of a known kind"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        read(tmp_path, name, content)
