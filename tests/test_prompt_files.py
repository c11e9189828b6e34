import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest

from circuitaudit.errors import AuditError
from circuitaudit.study import limits
from circuitaudit.tasks.files import read_task
from circuitaudit.tasks.rows import Row

HEADER = "prompt,counterfactual,answer,foil"
TITLES = [*HEADER.split(","), "pos_S2"]
CELLS = [["Then, Al met", "Then, Bo met", "NA", "None", "6"], ["a; b", "a; c", "01|2", "3", "0"]]
ROWS = [
    Row(prompt, {"counterfactual": other}, answers, foils, character_positions={"S2": offset})
    for prompt, other, answers, foils, offset in [
        ("Then, Al met", "Then, Bo met", (" NA",), (" None",), 6),
        ("a; b", "a; c", (" 01", " 2"), (" 3",), 0),
    ]
]


def table(rows, delimiter=","):
    def quoted(cell):
        return f'"{cell}"' if delimiter[0] in cell else cell

    return "".join(delimiter.join(map(quoted, row)) + "\n" for row in rows)


def rows_of(task):
    return [replace(row, where="") for row in task.rows]


def faults(path, **options):
    with pytest.raises(AuditError) as caught:
        read_task(path, **options)
    return caught.value.problems


@pytest.fixture
def write(tmp_path):
    def write(content, name="p.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def parquet(tmp_path):
    def parquet(**columns):
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "p.parquet")
        return tmp_path / "p.parquet"

    return parquet


PLAIN = table([TITLES, *CELLS])
SAVED = {
    "plain": PLAIN,
    "semicolons": table([TITLES, *CELLS], ";"),
    "tabs": table([TITLES, *CELLS], "\t"),
    "spaced": table([TITLES, *CELLS], ", "),
    "spaced but for quotes": table([TITLES, *CELLS], ", ").replace('", "', '","'),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "sep line": "sep=;\n" + table([TITLES, *CELLS], ";"),
    "title": 'Prompt,,,,\n"Made in May, 2024\n\n' + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n,,,,\n \n"),
    "index": table([["", *TITLES], *[[str(at), *row] for at, row in enumerate(CELLS)]]),
    "titles": table([["Prompt ", " COUNTERFACTUAL", " Answer ", " foil", " POS S2"], *CELLS]),
    "trailing delimiter": table([TITLES, *[[*row, ""] for row in CELLS]]),
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them(write, form):
    task = read_task(write(SAVED[form]))
    assert rows_of(task) == ROWS
    assert (task.bos, task.metric, task.held_out, task.assumed) == (False, "logit_diff", False, ())


def test_json_lines_keep_numbers_as_typed(write):
    lines = [json.dumps(dict(zip(TITLES, row, strict=True))) for row in CELLS]
    assert rows_of(read_task(write("\n\n".join(lines), "p.jsonl"))) == ROWS
    line = '{"prompt": "a", "counterfactual": "b", "answer": [1.50, "|"], "foil": 7}'
    [row] = read_task(write(line, "p.jsonl"), answer_prefix="").rows
    assert (row.answers, row.foils) == (("1.50", "|"), ("7",))


def test_parquet_with_typed_columns(parquet):
    path = parquet(prompt=["a b"], counterfactual=["c"], answer=[[5, 6]], foil=[52.0], pos_B=[2.0])
    [row] = read_task(path).rows
    assert (row.answers, row.foils, row.character_positions) == ((" 5", " 6"), (" 52",), {"B": 2})
    assert row.where == f"{path}, row 1"
    found = faults(parquet(prompt=["a"], counterfactual=[None], answer=[True], foil=[0.1]))
    assert ["as text" in fault for fault in found] == [False, True, True]
    assert "no column 'prompt'" in faults(parquet(text=["a"]))[0]


def test_reading_imports_neither_pandas_nor_torch(parquet):
    path = parquet(prompt=["a"], counterfactual=["b"], answer=["c"], foil=["d"])
    script = (
        "import pathlib, sys, circuitaudit.circuits.files, circuitaudit.tasks.files as files\n"
        "assert 'pyarrow' not in sys.modules\n"
        "files.read_task(pathlib.Path(sys.argv[1]))\n"
        "print({'pandas', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"


def test_spaces_line_breaks_and_places(write):
    path = write(f'{HEADER},pos_X\n"a\nb\n",c, d ,e,0\n\n a b  , a c ,d | e,f,3\n')
    first, second = read_task(path, answer_prefix="_").rows
    assert (first.prompt, first.answers, first.where) == ("a\nb\n", ("_d",), f"{path}, line 2")
    assert (second.prompt, second.counterfactuals) == (" a b", {"counterfactual": " a c"})
    assert (second.answers, second.where) == (("_d", "_e"), f"{path}, line 6")


def test_a_leading_space_on_one_side_is_kept_and_pointed_out(write):
    task = read_task(write(f"{HEADER}\n a, b,c,d\n a,b,c,d\n"))
    [note] = task.assumed
    assert task.rows[1].prompt == " a" and "1 of 2 rows" in note and "line 3" in note


def test_optional_columns(write):
    titles = f"Counterfactual_Hard,{HEADER},template,split,cluster,counterfactual_answer"
    task = read_task(write(f"{titles}\nh,a,b,c,d,t1,Test,01,x\nh,e,b,c,d,t2, DISCOVERY,2,x\n"))
    assert [(row.template, row.split, row.cluster) for row in task.rows] == [
        ("t1", "test", "01"),
        ("t2", "discovery", "2"),
    ]
    counterfactuals = list(task.rows[0].counterfactuals.items())
    assert counterfactuals == [("counterfactual", "b"), ("counterfactual_hard", "h")]
    assert task.held_out and "counterfactual_answer" in task.assumed[0]


def test_a_misspelt_split_column_is_pointed_out(write):
    [note] = read_task(write(f"{HEADER},splits\na,b,c,d,discovery\n")).assumed
    assert "columns: {split: splits}" in note


def test_mapped_columns(write):
    path = write("My data\nText;Other;Good;answer;template;At\nab;b;c;d;t;1\n")
    columns = {"prompt": "text", "counterfactual": "Other", "answer": "Good", "foil": "answer"}
    task = read_task(path, columns=columns | {"cluster": "template", "pos_S": "At"}, held_out=True)
    expected = Row("ab", {"counterfactual": "b"}, (" c",), (" d",), "t", "test", "t", {"S": 1})
    assert (rows_of(task), task.held_out, task.bos) == ([expected], True, False)
    assert "Did you mean 'Good'?" in faults(path, columns=columns | {"answer": "god"})[0]


def test_answer_prob_needs_no_foil(write):
    path = write("prompt,counterfactual,answer\na,b,c\n")
    assert read_task(path, metric="answer_prob").rows[0].foils == ()
    assert "no column 'foil'" in faults(path)[0]


def test_eap_token_ids(write):
    path = write(",clean,corrupted_hard,corrupted,correct_idx,incorrect_idx\n7,a,h,b,47,26.0\n")
    task = read_task(path)
    [row] = task.rows
    assert (row.answers, row.foils, task.foreign_ids, task.bos) == ((47,), (26,), True, True)
    assert list(row.counterfactuals.items()) == [("corrupted", "b"), ("corrupted_hard", "h")]
    assert "BOS" in task.assumed[0] and "`corrupted` gives the verdicts" in task.assumed[-1]
    task = read_task(path, bos=False)
    assert not task.bos and "BOS" not in " ".join(task.assumed)


def test_eap_years(write):
    task = read_task(write("clean,corrupted,label\nFrom 1705 to 17,From 1701 to 17,5\n"))
    [row] = task.rows
    assert row.foils == ("00", "01", "02", "03", "04", "05")
    assert (row.answers[0], row.answers[-1], len(row.answers)) == ("06", "99", 94)
    assert (task.metric, task.bos, task.foreign_ids) == ("prob_diff", True, False)


def test_auto_circuit(write):
    prompt = {"clean": "a b", "corrupt": "a c", "answers": [" X", "y"], "wrong_answers": [" Z"]}
    document = {"word_idxs": {"S1": 0, "S1+1": 1, "end": 1}, "prompts": [prompt]}
    path = write(json.dumps(document), "p.json")
    task = read_task(path)
    positions = {"S1": 0, "S1_plus_1": 1}
    expected = Row("a b", {"counterfactual": "a c"}, (" X", "y"), (" Z",))
    assert (rows_of(task), task.bos) == ([replace(expected, token_positions=positions)], True)
    assert "`S1_plus_1`" in " ".join(task.assumed)
    assert read_task(path, answer_prefix="").rows[0].answers == ("X", "y")


def test_all_faults_come_at_once_with_their_lines(write):
    rows = {
        "a,b,c,d,0,test": "6 cells, but the header has 7",
        "a,a,b,c,d,0,test,": "8 cells",
        '"a" b,b,c,d,0,test,1': "cannot be split",
        f"{HEADER},pos_S,split,cluster": "header is repeated",
        " ,b,c,d,0,test,1": "'prompt': the cell is empty",
        "a,b,c,d,1.5,test,1": "not a whole number",
        "a ,b,c,d,1,test,1": "outside the prompt",
        "a,b,c|d,d,0,test,1": "both an answer and a foil",
        "a,b,c| c,d,0,test,1": "in the set twice",
        "a,b,c|,d,0,test,1": "empty member",
        "a,b,c,d,0,train,1": "'train' is not a split",
        "a,b,c,d,0,,1": "'' is not a split",
        "a,b,c,d,0,test,": "'cluster': the cell is empty",
        "z,b,c,d,0,test,1": "also a discovery prompt",
    }
    path = write("\n".join([f"{HEADER},pos_S,split,cluster", "z,b,c,d,0,discovery,1", *rows]))
    found = faults(path)
    assert len(found) == len(rows)
    for line, words in enumerate(rows.values(), 3):
        assert any(fault.startswith(f"{path}, line {line}: ") and words in fault for fault in found)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.csv", "", "empty"),
        ("p.csv", " \n", "empty"),
        ("p.csv", HEADER, "no rows"),
        ("p.csv", f"{HEADER},split\na,b,c,d,discovery", "no row has the split test"),
        ("p.csv", "promt,counterfactual,answer,foil\na,b,c,d", "columns: {prompt: promt}"),
        ("p.csv", f"{HEADER},Answer\na,b,c,d,e", "'Answer' is given twice"),
        ("p.csv", f"{HEADER},pos_end\na,b,c,d,0", "last token"),
        ("p.csv", f"{HEADER},pos_S1+1\na,b,c,d,0", "position's name"),
        ("p.csv", f"e,f,g,h\n{HEADER}\na,b,c,d", "line 1: a row is above the header"),
        ("p.csv", "clean,corrupted,label\nThe keys,The key,1", "no year in the prompt"),
        ("p.csv", "clean,corrupted,label\n1799 to 17,1701 to 17,99", "no later"),
        ("p.csv", "prompt,counterfactual,label\n1705 to 17,1701 to 17,5", "no column 'answer'"),
        ("p.csv", pickle.dumps([1]), "a pickle"),
        ("p.xlsx", b"PK\x03\x04", "as CSV"),
        ("p.parquet", "text", "not a readable Parquet file"),
        ("p.jsonl", "{}\n[1]", "line 2: expected an object"),
        ("p.jsonl", "[1]", "prompt 1: expected an object"),
        ("p.jsonl", "{oops", "line 1: not valid JSON"),
        ("p.json", "[{}]", "no column 'prompt'"),
        ("p.json", "{}", "expected `prompts`"),
        pytest.param("p.json", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_refusals_name_the_file(write, name, content, words):
    path = write(content, name)
    found = faults(path)
    assert all(fault.startswith(str(path)) for fault in found)
    assert words in " ".join(found).replace(str(path), "")


def test_limits(write, parquet, monkeypatch):
    monkeypatch.setattr(limits, "PROMPT_ROWS", 100)
    monkeypatch.setattr(limits, "PROMPT_FILE_BYTES", 50_000)
    assert len(read_task(write(HEADER + "\na,b,c,d" * 100)).rows) == 100
    assert "100 rows" in faults(write(HEADER + "\na,b,c,d" * 101))[0]
    assert "100 rows" in faults(write("{}\n" * 101, "p.jsonl"))[0]
    assert "100 rows" in faults(parquet(prompt=["a"] * 101))[0]
    assert "over the limit" in faults(write("a" * 50_001))[0]
    assert "unpacks to over" in faults(parquet(prompt=["a" * 60_000]))[0]
    assert "unpacks to over" in faults(parquet(prompt=["a" * 1000] * 100))[0]
