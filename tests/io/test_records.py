import csv
import datetime
import io
import json

import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from glmjax.errors import InputError
from glmjax.io.records import convert_each, read_records, warn_of_unread
from glmjax.io.textfiles import decode, read_text
from glmjax.io.yamlfiles import read_yaml

CLEAN = [{"question": "Größer; 1, 2?", "answer": "2"}, {"question": "b", "answer": "3"}]
LINES = [json.dumps(fields, ensure_ascii=False) for fields in CLEAN]
ROWS = '"Größer; 1, 2?",2\nb,3\n'
SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def read(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return [record.fields for record in read_records(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\r\n\r\n".join(LINES)),
        ("a.jsonl", json.dumps(CLEAN, indent=2).replace("question", "Question")),
        ("a.txt", "\n".join(LINES)),
        ("a.jsonl", "My set [draft]\n\n" + "\n\ufeff".join(LINES)),
        ("a.json", "My set\n" + json.dumps(CLEAN)),
        ("a.json", "\n".join(json.dumps(fields, indent=1) for fields in CLEAN)),
        ("a.csv", f"```csv\nquestion,answer\n{ROWS}```\n"),
        ("stdin", f"question,answer\n{ROWS}"),
        ("a.csv", f"question,answer\n{ROWS}"),
        ("A.CSV", f"\n QUESTION ,Answer,\n,,\n{ROWS}".replace("\n", "\r")),
        ("a.csv", f"Question, and more; week 3\nBy Ann,\n\nquestion,answer\n{ROWS}"),
        ("a.csv", 'The "hard set, v2, final\nquestion;answer\n"Größer; 1, 2?";2\nb;3'),
        ("a.csv", 'sep=;\nquestion;answer\n"Größer; 1, 2?";2\nb;3'),
        ("a.csv", 'question, answer\n "Größer; 1, 2?", 2\nb, 3'),
        ("a.json", "\n".join(LINES).replace(', "answer', ',\n "answer')),
        ("a.json", LINES[0] + "\n" + json.dumps(CLEAN[1], indent=0)),
        ("stdin", "Here it is:\n```json\n" + json.dumps(CLEAN, indent=1) + "\n```"),
        ("a.csv", "id\nquestion,answer\n" + ROWS.replace("\n", ",\n")),
        ("a.csv", "question,answer\n" + ROWS.replace("\n", "\nquestion,answer\n", 1)),
        ("a.md", "# Set\n\n| Question | Answer |\n|:--|--:|\n| Größer; 1, 2? | 2 |\n| b | 3 |\n"),
        ("a.md", "question | answer\n--- | ---\nGrößer; 1, 2? | 2\nb | 3"),
        ("a.txt", "question\tanswer\r\nGrößer; 1, 2?\t2\r\nb\t3\r\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, encoding):
    assert read(tmp_path / name, content, encoding) == CLEAN


@pytest.mark.parametrize("filler", [0, 12_000])
@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "A café\u2019s 4 tables seat 4 each. How many?"),
        ("cp1252", "It\u2019s"),
        ("cp1252", "It costs £5"),
        ("cp1250", "Ile to jest pięć plus sześć?"),
        ("cp1251", "Сколько будет два плюс два?"),
        ("gbk", "谢谢,1\n中国的首都是哪里"),  # the first of these lines is also valid UTF-8
        ("big5", "中國的首都是哪裡"),
        ("cp932", "日本の首都はどこですか"),
        ("cp949", "한국의 수도는 어디입니까"),
    ],
)
def test_code_pages_are_read_and_named(caplog, encoding, question, filler):
    text = "question,answer\n" + "What is 1 + 2?,3\n" * filler + f"{question},1\nWhat is 2 + 2?,4\n"
    assert decode("a.csv", text.encode(encoding)) == text
    assert "so the whole file is read as" in caplog.text and max(question) in caplog.text


@SEEDED
@given(
    st.sampled_from([0, 1, 1999, 199_999]),
    st.lists(st.sampled_from([*"aé中😀\n\\\x1b\f", "+AGE-", "~{<:~}", "\x1b$B", "<meta charset=cp1251>", "%PDF-"])),
)
def test_utf8_is_never_misread(caplog, filler, pieces):
    text = "x" * filler + "".join(pieces)
    assert decode("a.csv", text.encode()) == text and not caplog.text


@pytest.mark.parametrize("prompt", ["Größer als zwölf?", "中国的首都是哪里"])
def test_a_damaged_byte_spoils_its_own_line_alone(tmp_path, caplog, prompt):
    path, line = tmp_path / "a.csv", f"{prompt}\n".encode()
    path.write_bytes(b"prompt\n" + line * 200 + b"caf\xe9\n" + line)
    *before, damaged, after = read_records(path)
    assert [record.fields for record in (*before, after)] == [{"prompt": prompt}] * 201
    assert damaged.where.endswith("line 202") and "neither UTF-8 nor UTF-16" in damaged.error
    path.write_bytes(b"prompt\ncaf\xe9\n" + line * 200)
    damaged, *after = read_records(path)
    assert damaged.error and [record.fields for record in after] == [{"prompt": prompt}] * 200 and not caplog.text


def test_no_code_page_is_guessed_for_a_checkpoint(tmp_path):
    (path := tmp_path / "chat_template.jinja").write_bytes("a\r\nĠé".encode("utf-8-sig"))
    assert read_text(path) == "a\r\nĠé"
    path.write_bytes("a\nA café".encode("cp1252"))
    with pytest.raises(InputError, match="line 2: the text is neither UTF-8 nor UTF-16"):
        read_text(path)


def test_yaml_as_people_save_it(tmp_path):
    (tmp_path / "a.yaml").write_bytes("# für zwei Geräte\nmodel:\xa02\n".encode("cp1252"))
    assert read_yaml(tmp_path / "a.yaml") == {"model": 2}


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("My prompts\nprompt\na, b\ntext", ["a, b", "text"]),
        ("prompt\nDear Sir,\nHello, world\na;b\tc|d\n", ["Dear Sir,", "Hello, world", "a;b\tc|d"]),
        ('prompt\r\n"a\r\nb\rc"\r\n', ["a\r\nb\rc"]),
        ('prompt\r\na\r\n"To JSON:\nid,prompt\n1,hello"\r\nb\r\n', ["a", "To JSON:\nid,prompt\n1,hello", "b"]),
        ('id\tprompt\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ('| id | prompt |\n|-|-|\n| 1 | "a \\| \\frac |\n| - | - |\n', ['"a | \\frac', "-"]),
        ("```\nprompt\na\n```\n", ["a"]),
    ],
)
def test_cells_stay_as_typed(tmp_path, content, prompts):
    assert [fields["prompt"] for fields in read(tmp_path / "a.csv", content)] == prompts


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "Week 3\n\nBy Ann\nprompt\na", "line 1, 3: skipped as a title"),
        ("a.jsonl", 'Week 3\n{"prompt": "a"}', "line 1: skipped as a title"),
        ("a.csv", "id,prompt\n1,a\nid,prompt\n2,b", "line 3: skipped as a repeat of the header"),
        ("a.csv", "Prompt\nid,prompt\n1,a", "line 2: read as a record"),
        ("a.csv", 'prompt,id\n"To be,1\nand,2\nIs it 10",3', "line 2: quotes join lines that look like rows"),
        ("a.csv", "prompt,\nHello, world", "these fields are not read: column 2"),
    ],
)
def test_what_is_left_out_or_joined_is_reported(tmp_path, caplog, name, content, warning):
    (tmp_path / name).write_text(content)
    warn_of_unread(read_records(tmp_path / name), ["prompt"])
    assert len(caplog.messages) == 1 and warning in caplog.text


@pytest.mark.parametrize("bad", ['"What is 9 + 9?"', "null", "12", "[]", "[1, 2]", '{"question": ', "{", 'n": 1}'])
def test_bad_first_lines_are_records(tmp_path, bad):
    (tmp_path / "a.jsonl").write_text("\n".join([bad, "null", *LINES]), encoding="utf-8")
    first, second, *others = read_records(tmp_path / "a.jsonl")
    assert first.error and second.error and first.where.endswith("line 1")
    assert [record.fields for record in others] == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'question,answer\n"a,1\nb,2', "a.csv, line 2: this is not valid CSV"),
        ("a.csv", 'prompt\n"Hi" she said', "line 2: this is not valid CSV: a line end expected"),
        ("a.tsv", 'question\tanswer\n"To be\t1\nb\t2\nIs it 10"\t3', "line 2: .* quotes join the rows .* to line 4"),
        ("a.json", '{"a": 1,\n "b": 2}\n{"a": 1,\n "b": }', "line 4: this is not valid JSON"),
        ("a.json", '[\n{"a": },\n{"a": 1}\n]', "line 2: this is not valid JSON"),
        ("a.csv", "answer,Answer\n1,2", "line 1: the field answer stands twice"),
        ("a.csv", "question,answer\n", "holds no records"),
        ("a.csv", "", "holds no records"),
        ("a.csv", "PK\x03\x04", "is a workbook"),
        ("a.jsonl", "", "holds no records"),
        ("a.jsonl", "question,answer\na,1", "line 1: this is not valid JSON"),
        ("a.json", 'Title\n[{"a": 1},\n{"a": }]', "line 3: this is not valid JSON"),
        ("a.parquet", "question,answer\na,1", "is not valid Parquet"),
    ],
)
def test_faults_name_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.csv", b"c, d,2", "the row has 3 fields, but the header has 2"),
        ("a.csv", b"c", "the row has 1 fields"),
        ("a.csv", b"c,Dear Sir,", "the row has 3 fields"),
        ("a.jsonl", b'{"a": ', "not valid JSON: Expecting value at column 6"),
        ("a.jsonl", b'"a"', "must be a JSON object, not str"),
        ("a.jsonl", b'{"a": 1, "A": 2}', "the field a stands twice"),
        pytest.param("a.jsonl", b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", "more than 64 levels", id="deep"),
        pytest.param("a.jsonl", b"[" * 100_000, "not valid JSON", id="deeper"),
    ],
)
def test_a_bad_record_keeps_its_place_and_spares_the_others(tmp_path, name, bad, cause):
    lines = LINES if name == "a.jsonl" else ["question,answer", *ROWS.splitlines()]
    (tmp_path / name).write_bytes(b"\n".join([*map(str.encode, lines[:-1]), bad, lines[-1].encode()]))
    first, error, last = convert_each(read_records(tmp_path / name), lambda record: record.fields)
    assert [first, last] == CLEAN
    assert f"{name}, line {len(lines)}: " in str(error) and cause in str(error)


def test_ids_become_json(tmp_path):
    ids = [datetime.date(2026, 1, 2), None]
    pyarrow.parquet.write_table(pyarrow.table({"ID": ids}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text('{"id": NaN}\n{"id": 1e999}\n{"id": 0}\n{"id": [1]}')
    records = [*read_records(tmp_path / "a.parquet"), *read_records(tmp_path / "a.jsonl")]
    assert [record.id_or(7) for record in records] == ["2026-01-02", 7, 7, 7, 0, [1]]


@SEEDED
@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), st.text() | st.lists(st.integers()), min_size=1), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\n \n"]),
    st.data(),
)
def test_any_json_lines_read_back_up_to_wherever_they_are_torn(tmp_path, records, encoding, ending, data):
    lines = [json.dumps(fields, ensure_ascii=False) + ending for fields in [{"a": ""}, *records]]
    assert read(tmp_path / "a.jsonl", "".join(lines), encoding)[1:] == records
    whole, kept = "".join(lines).encode(encoding), "".join(lines[:-1]).encode(encoding)
    (tmp_path / "a.jsonl").write_bytes(whole[: data.draw(st.integers(len(kept), len(whole)))])
    found = [record.fields for record in read_records(tmp_path / "a.jsonl")[1:] if not record.error]
    assert found in (records, records[:-1])


@SEEDED
@given(
    st.lists(st.tuples(*[st.text('ab ,;|\t\n"é\u2028', min_size=1).filter(str.strip)] * 2), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["", "A title, or two; really\n", "\n\n"]),
)
def test_any_table_reads_back(tmp_path, rows, separator, title):
    csv.writer(table := io.StringIO(), delimiter=separator).writerows([("Question", "Answer"), *rows])
    assume(separator != "\t" or not any("\t" in q + a and "\n" in q + a for q, a in rows))  # may look like two rows
    assert read(tmp_path / "a.csv", title + table.getvalue()) == [{"question": q, "answer": a} for q, a in rows]


@SEEDED
@given(st.text('{}[]":,;\t\r\n\0 a1\xff\xfe\xd8'), st.sampled_from(["a.csv", "a.jsonl"]))
def test_any_bytes_give_records_or_a_message(tmp_path, content, name):
    try:
        assert read(tmp_path / name, content, "latin-1")
    except InputError as error:
        assert name in str(error)
