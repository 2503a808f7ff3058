"""Data files as people save them: the same records as from clean ones, or an error with file, line and cause."""

import csv
import gzip
import io
import json
import random
import sys

import pytest

from qwen_gdn.data.reading import Reading
from qwen_gdn.data.records import Text, read_records
from qwen_gdn.data.sources import open_source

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


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def pair(prompt, completion):
    return [said("user", prompt), said("assistant", completion)]


def meaning(record):
    """A text as a string; a chat as its messages, with a weight of 0 on the answers in its prompt, and its tools."""
    if isinstance(record, Text):
        return "".join(record.blocks)
    messages = [
        message | {"weight": 0} if number < record.first_trained and message["role"] == "assistant" else message
        for number, message in enumerate(record.messages)
    ]
    return (messages, record.tools) if record.tools else messages


def read_all(name, reading=None, **options):
    return [meaning(record) for record in read_records(open_source(name, **options), reading or Reading())]


def read(folder, name, content, reading=None):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_all(path, reading)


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
    "joined-capitals.csv": table(PAIRS[:1]) + table(PAIRS[1:], ("Prompt", "Completion")),
    "padded.csv": table([(*texts, "") for texts in PAIRS]),
    "joined-with-mark.csv": table(PAIRS[:1]) + "\ufeff" + table(PAIRS[1:]),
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
            assert read(tmp_path, name, content) == [pair(*texts) for texts in PAIRS], (encoding, newline)


@pytest.mark.parametrize("name", FILES)
def test_gzip_and_the_ends_of_blocks_change_nothing(name, tmp_path, monkeypatch):
    for size in (4, 5, 7, 64):
        monkeypatch.setattr("qwen_gdn.data.files.BLOCK_BYTES", size)
        content = gzip.compress(FILES[name].replace("\n", "\r\r\n").encode())
        assert read(tmp_path, f"{name}.gz", content) == [pair(*texts) for texts in PAIRS], size
        assert read(tmp_path, "a.txt", " \n" * 9 + "a" + " " * 20 + "é\r\nb" + "\n" * 20) == ["a" + " " * 20 + "é\nb"]


def test_plain_text_is_one_record(tmp_path):
    assert read(tmp_path, "a.txt", "\r\nOne\r\n\r\nTwo é\r\n".encode("utf-16")) == ["One\n\nTwo é"]


def test_a_single_column_needs_no_delimiter(tmp_path):
    assert read(tmp_path, "a.csv", "Text\nyes, and no\n007\n") == ["yes, and no", "007"]
    for title in ("My export\nMay 2024\n\n", 'My export\n""\n', "# Exported in May\n"):
        assert read(tmp_path, "a.csv", f"{title}text\na\nb\n", reading := Reading()) == ["a", "b"]
        assert "the title above it is not data" in reading.notes[0]
    assert read(tmp_path, "a.csv", 'text\nfirst,\n"then\nlast"\n') == ["first,", "then\nlast"]


def test_a_quote_that_encloses_no_cell_of_a_tsv_file_is_text(tmp_path):
    pairs = [("Which?", '"Blue" it is.'), ('"Open', "yes"), ("Size?", 'About 3" or so')]
    content = "prompt\tcompletion\n" + "".join(f"{prompt}\t{completion}\n" for prompt, completion in pairs)
    assert read(tmp_path, "a.tsv", content) == [pair(*texts) for texts in pairs]
    pairs = [("Code?", "def f():\n\treturn 1"), ("Quote?", '"Blue" it is.')]
    assert read(tmp_path, "a.tsv", table(pairs, delimiter="\t")) == [pair(*texts) for texts in pairs]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_what_csv_writer_wrote_is_read_back_or_refused_as_ambiguous(delimiter, tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        pairs = [["".join(rng.choices('ab",;\t\n ', k=rng.randint(0, 6))) + "x" for _ in "pc"] for _ in range(3)]
        try:
            assert read(tmp_path, "a.csv", table(pairs, delimiter=delimiter)) == [pair(*texts) for texts in pairs]
        except ValueError as error:
            assert delimiter == "\t" and "may be one row" in str(error)
            refused += 1
    assert refused < 20


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_record_is_not_taken_for_the_header(delimiter, tmp_path):
    pairs = [("Name three kinds", "audio, text, image"), ("Count", "one, two, three")]
    assert read(tmp_path, "a.csv", table(pairs, delimiter=delimiter)) == [pair(*texts) for texts in pairs]


def calling(**arguments):
    return said("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


SYSTEM, TOOL = said("system", "Be brief."), {"type": "function", "function": {"name": "f"}}
PAIR, WITH_CONTEXT = {"prompt": "Hi", "completion": "Hello"}, pair("Hi\n\nIt rains.", "Hello")
REASONED = [CHAT[0], CHAT[1] | {"reasoning_content": "Be kind."}]
SECOND_ONLY = [CHAT[0], CHAT[1] | {"weight": 0}, *pair("And?", "Bye")]
SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "Hi"},
    {"from": "gpt", "value": "Hello"},
]
FORMS = {
    "messages": ({"messages": CHAT}, CHAT),
    "untidy": ({"messages": [{"Role": "User", "Content": "Hi"}, CHAT[1] | {"tool_calls": None}]}, CHAT),
    "sharegpt": ({"conversations": SHAREGPT}, [SYSTEM, *CHAT]),
    "alpaca": ({"instruction": "Hi", "input": "", "output": "Hello"}, CHAT),
    "alpaca with input": ({"instruction": "Hi", "input": "It rains.", "output": "Hello"}, WITH_CONTEXT),
    "question": ({"question": "Hi", "answer": "Hello"}, CHAT),
    "response": ({"prompt": "Hi", "response": "Hello"}, CHAT),
    "context": (PAIR | {"context": "It rains."}, WITH_CONTEXT),
    "system": ({"system": "Be brief.", "messages": CHAT}, [SYSTEM, *CHAT]),
    "system prompt": (PAIR | {"System Prompt": "Be brief."}, [SYSTEM, *CHAT]),
    "blank system": (PAIR | {"system": " "}, CHAT),
    "lists": ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
    "list and string": ({"prompt": CHAT[:1], "completion": "Hello"}, CHAT),
    "messages and completion": ({"messages": [*CHAT, said("user", "And?")], "completion": "Bye"}, SECOND_ONLY),
    "loss": ({"messages": [CHAT[0], CHAT[1] | {"loss": False}, *pair("And?", "Bye")]}, SECOND_ONLY),
    "reasoning": ({"messages": [CHAT[0], CHAT[1] | {"reasoning": "Be kind."}]}, REASONED),
    "reasoning column": (PAIR | {"reasoning": "Be kind."}, REASONED),
    "reasoning part": (
        {
            "messages": [
                said("user", [{"type": "text", "text": "Hi"}]),
                said("assistant", [{"type": "thinking", "thinking": "Be kind."}, {"type": "text", "text": "Hello"}]),
            ]
        },
        REASONED,
    ),
    "tools": (PAIR | {"tools": [TOOL]}, (CHAT, [TOOL])),
    "functions": (
        {
            "functions": [TOOL["function"]],
            "messages": [CHAT[0], said("assistant", None, function_call={"name": "f", "arguments": '{"a": null}'})],
        },
        ([CHAT[0], calling(a=None)], [TOOL]),
    ),
    "nulls": (
        {"tools": [TOOL | {"strict": None}], "messages": [CHAT[0], calling(a=1, b=None)]},
        ([CHAT[0], calling(a=1)], [TOOL]),
    ),
    "metadata": (PAIR | {"id": 1, "source": "the web", "score": 0.5, "label": True, "batch": "b7"}, CHAT),
    "repeats": ({"prompt": "Hi", "messages": CHAT, "answer": "Hello", "text": "User: Hi. Bot: Hello"}, CHAT),
    "text": ({"text": "Hi there", "title": "A greeting", "label": 0}, "Hi there"),
    "classified text": ({"text": "Hi there", "target": 1}, "Hi there"),
    "sharegpt call": (
        {"conversations": [SHAREGPT[1], {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'}]},
        [CHAT[0], calling(a=1)],
    ),
    "reasoning setting": ({"messages": CHAT, "reasoning": "off", "thinking": False}, CHAT),
    "masked": ({"messages": [CHAT[0], CHAT[1] | {"masked": True}, *pair("And?", "Bye")]}, SECOND_ONLY),
    "not masked": ({"messages": [message | {"masked": False} for message in CHAT]}, CHAT),
    "training": ({"messages": [CHAT[0], CHAT[1] | {"training": False}, *pair("And?", "Bye")]}, SECOND_ONLY),
    "described text": ({"text": "Hi there", "summary": "One person greets another.", "label_text": "warm"}, "Hi there"),
    "labels": ({"messages": CHAT, "team": "Data Science", "train": True, "has_system": False}, CHAT),
    "tidied prompt": ({"prompt": "hi!", "messages": CHAT}, CHAT),
    "template switch": ({"messages": CHAT, "chat_template_kwargs": {"enable_thinking": False, "rules": ""}}, CHAT),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_means_the_same_in_json_a_table_and_parquet(form, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    record, want = FORMS[form]
    assert read(tmp_path, "a.jsonl", lines([record])) == [want]
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    assert read(tmp_path, "a.csv", table([cells], record)) == [want]
    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert read_all(tmp_path / "a.parquet") == [want]


def test_a_chat_that_a_prompt_quotes_stays_text(tmp_path):
    assert read(tmp_path, "a.jsonl", lines([PAIR | {"prompt": json.dumps(CHAT)}])) == [pair(json.dumps(CHAT), "Hello")]


def test_columns_are_named_or_ignored_and_the_rest_is_reported(tmp_path):
    record = {"Q": "Hi", "A": "Hello", "rules": "Be brief.", "text": "Some other text"}
    for name, content in (("a.jsonl", lines([record])), ("a.csv", table([record.values()], record))):
        reading = Reading({"prompt": "q", "completion": "a", "system": "rules"})
        assert read(tmp_path, name, content, reading) == [[SYSTEM, *CHAT]]
        assert reading.ignored == {"text"}
    assert read(tmp_path, "a.jsonl", lines([PAIR | {"context": "a"}]), Reading(ignore={"context"})) == [CHAT]
    weighted = lines([{"messages": SECOND_ONLY, "weight": 2, "content": "Some other text"}])
    assert read(tmp_path, "a.jsonl", weighted, Reading(ignore={"weight", "content"})) == [SECOND_ONLY]
    preferred = lines([{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}])
    assert read(tmp_path, "a.jsonl", preferred, Reading({"prompt": "prompt", "completion": "chosen"})) == [CHAT]


def test_parquet_adds_no_fields_and_names_its_rows(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path, chats = tmp_path / "a.parquet", [[CHAT[0], calling(a=1)], [CHAT[0], calling(b="x")]]
    parquet.write_table(pyarrow.table({"Messages": chats}), path)
    assert read_all(path) == read(tmp_path, "a.parquet.gz", gzip.compress(path.read_bytes())) == chats
    assert [record.place for record in read_records(open_source(path), Reading())][1] == f"{path}, row 2"
    with pytest.raises(ValueError, match=r"cut\.parquet is not a whole Parquet file"):
        read(tmp_path, "cut.parquet", path.read_bytes()[:-20])


def test_a_folder_is_its_data_files_in_order(tmp_path):
    contents = {
        "a.jsonl": lines([PAIR]),
        "more/b.csv": "text\nsecond\n",
        "notes.md": "third",
        "README.md": "A card",
        "LICENSE.txt": "A licence",
        ".cache/c.txt": "hidden",
        "held.jsonl": lines([PAIR]),
        "sheet.xlsx": "",
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert read_all(tmp_path, reading := Reading(), exclude=[tmp_path / "held.jsonl"]) == [CHAT, "second", "third"]
    assert reading.notes[-1] == "Not read, as their format is unknown: sheet.xlsx."


def test_saved_data_sets_give_one_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    chats = [[CHAT[0], calling(a=1)], [CHAT[0], calling(b="x")]]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    train, test = datasets.Dataset.from_dict({"messages": chats}, features), datasets.Dataset.from_list([PAIR])
    test.save_to_disk(tmp_path / "one")
    assert read_all(tmp_path / "one") == [CHAT]
    other = datasets.Dataset.from_dict({"messages": [CHAT]}, features)
    datasets.DatasetDict(train=train, test=other).save_to_disk(tmp_path / "both", num_shards={"train": 2, "test": 1})
    assert read_all(tmp_path / "both") == chats
    assert read_all(tmp_path / "both", split="test") == [CHAT]
    with pytest.raises(ValueError, match=r"has no split dev\. Choose one with --split: train, test"):
        read_all(tmp_path / "both", split="dev")
    next((tmp_path / "both" / "train").glob("*.arrow")).unlink()
    with pytest.raises(FileNotFoundError, match=r"\.arrow is missing"):
        read_all(tmp_path / "both")


def test_a_hub_name_goes_through_datasets(tmp_path, monkeypatch):
    """A local folder stands in for the Hub's repository."""
    datasets = pytest.importorskip("datasets")
    (tmp_path / "chats").mkdir()
    (tmp_path / "chats" / "train.jsonl").write_text(lines([PAIR]))
    (tmp_path / "chats" / "test.jsonl").write_text(lines([PAIR | {"prompt": "Other"}]))
    load = datasets.load_dataset
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, subset: load(name.replace("someone", str(tmp_path)), subset, cache_dir=tmp_path / "cache"),
    )
    assert read_all("someone/chats") == [CHAT]
    assert read_all("someone/chats", split="test") == [pair("Other", "Hello")]
    with pytest.raises(ValueError, match="someone/absent is not a file or a folder, and the Hub gave no such data set"):
        read_all("someone/absent")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ImportError, match="pip install datasets"):
        read_all("someone/chats")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_record_past_the_size_limit_is_refused_before_its_end_is_read(name, tmp_path):
    start = '{"text": "a"}\n{"text": "' if name == "a.jsonl" else "text\n"
    content = gzip.compress(start.encode()) + gzip.compress(b"a" * 10**6) * 100 + b"damaged"
    with pytest.raises(ValueError, match="line 2: the record is larger than the limit of 32 MB"):
        read(tmp_path, f"{name}.gz", content)


def saying(*messages):
    return lines([{"messages": messages}])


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
        ("a.jsonl", GOOD + '{"body": "b", "completion": "c"}', "line 3: found body, completion, but"),
        ("a.jsonl", GOOD + lines([{"messages": CHAT[:1]}]), "line 3: the chat has no assistant's turn"),
        ("a.jsonl", saying({"who": "human", "says": "a"}), "line 1: message 1 has who, says"),
        ("a.jsonl", lines([{"messages": [{"role": "bot", "content": "a"}]}]), "line 1: message 1 has the role 'bot'"),
        ("a.jsonl", lines([{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}]), "line 1: .*audio"),
        ("a.json", '[\n{"text": "a"},\n{"txt": "b"}\n]', "line 3: found txt"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: the list never ends"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 fields, but the header has 2"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: broken quoting"),
        ("a.csv", "prompt,completion\na,b\nc\n", "line 3: completion is empty"),
        ("a.csv", "q,a\na,b\n", 'line 1: "q,a" is not a header .* --columns'),
        ("a.csv", "id,kind,body\n1,text,a\n2,text,b\n", 'line 1: "id,kind,body" is not a header'),
        ("a.csv", "prompt,completion\na,b\n,c\n", "line 3: prompt is empty"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "line 1: text is .* orient='records'"),
        ("a.jsonl", lines([{"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}]), "line 1: the chat has no assistant's"),
        ("a.jsonl", lines([{"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}]), "line 1: message 2 has the weight"),
        ("a.csv", "text,text\na,b\n", "line 1: the header has 'text' twice"),
        ("a.csv", "text\na\ncafé\n".encode("cp1252"), "line 3: byte 0xe9 is not valid UTF-8"),
        ("a.txt", b"some text\n\0\0", "line 2: a zero byte"),
        ("a.txt", " \n", "has nothing to train on"),
        ("a.csv", "text\n", "has nothing to train on"),
        ("a.jsonl", lines([{"prompt": "a", "chosen": "b", "rejected": "c"}]), "line 1: .*DPOTrainer"),
        ("a.jsonl", lines([PAIR | {"label": True}, PAIR | {"label": False}]), "line 2: label is false.*KTOTrainer"),
        ("a.csv", "prompt,completion,label\na,b,FALSE\n", "line 2: label is false.*KTOTrainer"),
        ("a.jsonl", lines([{"text": "Red or blue?", "output": "blue"}]), "line 1: the record has the field output"),
        ("a.jsonl", lines([{"messages": CHAT, "completion": "Bye"}]), "line 1: the record has the field completion"),
        ("a.jsonl", lines([PAIR | {"history": [["a", "b"]]}]), "line 1: the record has the field history"),
        ("a.jsonl", lines([PAIR | {"background": "It rains."}]), "line 1: .* --columns ignore=background"),
        ("a.jsonl", lines([PAIR | {"weight": 0}]), "line 1: the record has the field weight"),
        ("a.jsonl", lines([PAIR | {"videos": ["a"]}]), "line 1: the record has the field videos"),
        ("a.jsonl", lines([PAIR | {"audio_path": "a"}]), "line 1: the record has the field audio_path"),
        ("a.jsonl", lines([{"text": "a", "image": "b.png"}]), "line 1: the record has the field image"),
        ("a.jsonl", lines([{"text": "a", "file_name": "b.png"}]), "line 1: the record has the field file_name"),
        ("a.jsonl", lines([PAIR | {"image": "b.png"}]), 'line 1: the image "b.png" is not a file'),
        ("a.jsonl", lines([PAIR | {"image": "https://example.invalid/b.png"}]), "line 1: the image .* is a URL"),
        ("a.jsonl", saying(said("user", [{"type": "image"}]), CHAT[1]), "line 1: the record lists 0 images"),
        ("a.jsonl", saying(CHAT[0], CHAT[1] | {"refusal": "No"}), "line 1: message 2 has the field refusal"),
        ("a.jsonl", lines([{"system": "a", "messages": [SYSTEM, *CHAT]}]), "line 1: system differs"),
        ("a.jsonl", lines([PAIR | {"functions": [{"parameters": {}}]}]), "line 1: .* Give each function a name"),
        ("a.jsonl", saying(*pair(None, "Hello")), "line 1: the content of message 1 is null"),
        ("a.jsonl", saying(*CHAT) + saying(*pair("Hi", " ")), "line 2: the answer in message 2 is empty"),
        ("a.jsonl", '{"text": "a", "text": "b"}', 'line 1: the key "text" is there twice'),
        ("a.jsonl", lines([CHAT, CHAT]), 'line 1: found a single message, or a list .* under "messages"'),
        ("a.jsonl", lines([{"\x1b[2Jnote": "a"}]), r"line 1: found \\x1b\[2Jnote"),
        pytest.param("a.jsonl", GOOD + '{"text": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 3: .* nested", id="deep"),
        ("a.jsonl", '{"text": "a", "meta": ' + "[" * 64 + "]" * 64 + "}", "line 1: .* nested more than 64"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td\ne\tf"\n', "line 2: a quote opens here"),
        ("a.csv", "text\na\ntext\nb\n", 'line 3: "text" may be a text, or the header again'),
        ("a.csv", "a\nb\nText\nc\n", 'line 1: "a" is not a header'),
        ("a.csv", "a,b\nprompt,completion\nc,d\n", 'line 1: "a,b" is not a header'),
        ("a.csv", "id,text\n1,first,\n2,second\n", "line 2: unlike other rows, it ends with ','"),
        ("a.csv", table([[str(CHAT[:1]), "b"]]), "line 2: prompt is not valid JSON"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-4], "is not a whole gzip file"),
        ("a.xlsx", "", "is not of a known kind"),
        ("a.csv", "a\n\nb\n\nText\n\nc\n", 'line 1: "a" is not a header'),
        (
            "a.csv",
            "prompt,completion\na,b\ncompletion,prompt\nd,c\n",
            "line 3: the header is repeated in another order",
        ),
        ("a.jsonl", saying(CHAT[0], CHAT[1] | {"loss_scale": 0}), "line 1: message 2 has the field loss_scale"),
        ("a.jsonl", saying(CHAT[0], CHAT[1] | {"is_trainable": False}), "line 1: message 2 has the field is_trainable"),
        ("a.jsonl", lines([{"text": "Red or blue", "output": "blue"}]), "line 1: the record has the field output"),
        ("a.jsonl", lines([{"messages": CHAT, "completion": "Hell"}]), "line 1: the record has the field completion"),
        ("a.csv", "question,A,B,answer\nWhich?,red,blue,A\n", "line 2: the record has the field A"),
        ("a.csv", "question,option_a,answer\nWhich?,red,A\n", "line 2: the record has the field option_a"),
        ("a.jsonl", lines([PAIR | {"weather": "It rains."}]), "line 1: the record has the field weather"),
        ("a.jsonl", lines([PAIR | {"chat_template_kwargs": {"rules": "a"}}]), "line 1: .* field chat_template_kwargs"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        read(tmp_path, name, content)
