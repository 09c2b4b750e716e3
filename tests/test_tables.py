import csv
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data import table_labels
from data.rows import read_rows
from data.table_splits import read_splits
from data.tables import Record, read_table, tidy
from vivace.errors import VivaceError

COLUMNS = ("text", "label")
CLEAN = [("Good, really; café", "pos"), ('He said "no"', "neg")]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def cells(path):
    return [record.cells for record in read_table(path, COLUMNS)]


def labelled(*labels):
    return [Record("t.csv", "line", number, (f"text {number}", label)) for number, label in enumerate(labels, 2)]


def test_words_that_mean_missing_elsewhere_stay_text(tmp_path):
    path = write(tmp_path / "t.csv", '\ufefftext,label\nnull,0\nNA,1\nNone,0\n"two\nlines",1\n007,NaN\n')
    assert cells(path) == [("null", "0"), ("NA", "1"), ("None", "0"), ("two\nlines", "1"), ("007", "NaN")]
    assert [record.number for record in read_table(path, COLUMNS)] == [2, 3, 4, 5, 7]


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_unicode_separators_do_not_end_a_row(tmp_path, name):
    rows = [("a\u2028b", "x"), ("c\x85d", "y")]
    as_json = "".join(json.dumps(dict(zip(COLUMNS, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
    text = as_json if name == "t.jsonl" else "\n".join(map(",".join, [COLUMNS, *rows]))
    assert cells(write(tmp_path / name, "\ufeff" + text)) == rows


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.CSV", ' Label , TEXT \r\npos, "Good, really; cafe\u0301"\r\n,\r\n\r\nneg,He said "no"'),
        ("t.csv", 'My reviews, 2024\n\nid;text;label;\n1;"Good, really; café";pos;\n2;"He said ""no""";neg;\n;;;\n'),
        ("t.csv", 'sep=|\rtext|label\rGood,\xa0really; café|pos\rtext|label\rHe said "no"|neg\r'),
        ("t.csv", 'text\tlabel\nGood, really; café\tpos\n"He said ""no"""\tneg\n'),
        ("t.json", '[{"Text": "Good, really; café", "label": "pos"}, {"label": "neg", "text": "He said \\"no\\""}]'),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, name, text):
    assert cells(write(tmp_path / name, text)) == CLEAN


def test_quotes_in_an_unquoted_tsv_never_join_rows(tmp_path):
    path = write(tmp_path / "t.tsv", 'text\tlabel\n"opens\t1\nplain\t0\ncloses"\t1\n')
    assert cells(path) == [('"opens', "1"), ("plain", "0"), ('closes"', "1")]


def test_parquet_gives_the_same_rows(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    table = arrow.table({"more": [[1], [2]], "Text": [text for text, _ in CLEAN], "label": [1, None]})
    parquet.write_table(table, tmp_path / "t.parquet")
    assert cells(tmp_path / "t.parquet") == [(CLEAN[0][0], "1"), (CLEAN[1][0], "")]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.text("ab ,;|\"'\n\u2028é", max_size=12), st.sampled_from(["x", "y,z"])), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, rows, separator, quoting):
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([COLUMNS, *rows])
    assert cells(tmp_path / "t.csv") == [(tidy(text), label) for text, label in rows]


def test_quoted_line_breaks_do_not_hide_the_tabs(tmp_path):
    (tmp_path / "t.csv").write_text('text\tlabel\n"a\nb"\ty,z\n"c\nd"\ty,z\n')
    assert cells(tmp_path / "t.csv") == [("a\nb", "y,z"), ("c\nd", "y,z")]


def test_rows_need_no_header(tmp_path):
    path = write(tmp_path / "labels.csv", "a.jpg;cat, tabby\n\nb.jpg;dog\n")
    assert read_rows(path) == [(1, ["a.jpg", "cat, tabby"]), (3, ["b.jpg", "dog"])]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "text,label\nfine,1\nnot, quoted,0\n", "t.csv, line 3: the header has 2 cells, and this row has 3"),
        ("t.csv", "text,label\nfine,1\nshort\n", "t.csv, line 3: the header has 2 cells, and this row has 1"),
        ("t.csv", 'text,label\nfine,1\n"never closed,0\nmore,1\n', "t.csv, line 3: a cell opens with a quote"),
        ("t.csv", "review,label\nfine,1\n", "t.csv, line 1: there is no column named text, only 'review, label'"),
        ("t.csv", "text,label,label\nfine,1,0\n", "2 columns are named label"),
        ("t.csv", "text,label\nfine,1\ncafé,0\n".encode("cp1252"), "t.csv, line 3: this is not UTF-8"),
        ("t.csv", "text,label\n", "has no rows"),
        ("t.csv", "text,label\nfine,1\n,0\n", "t.csv, line 3: the text is empty"),
        ("t.csv", "text,label\nfine,1\nbad,2\nTotal,3\n", "t.csv, line 4: this looks like a row of totals"),
        ("t.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b"\n', "t.jsonl, line 3: .* is not valid JSON"),
        ("t.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "t.jsonl, line 2: there is no column named label"),
        ("t.jsonl", '{"text": "a", "label": null}\n', "t.jsonl, line 1: the label is empty"),
        ("t.jsonl", '{"text": "a", "label": [1, 2]}\n', "t.jsonl, line 1: .* is not one text or number"),
        ("t.xlsx", "", "cannot be read as a workbook"),
        ("t.ods", "", "t.ods is not a table"),
    ],
)
def test_a_bad_row_is_an_error_that_names_its_file_and_line(tmp_path, name, text, message):
    with pytest.raises(VivaceError, match=message):
        table_labels.check_rows(read_table(write(tmp_path / name, text), COLUMNS))


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (("Spam", "ham", "spam", "Spam", "SPAM."), ["ham", "Spam"], [1, 0, 1, 1, 1]),
        (("10", "2", "2.0", "-1"), ["-1", "2", "10"], [2, 1, 1, 0]),
        (("C", "C++", "C#"), ["C", "C#", "C++"], [0, 2, 1]),
    ],
)
def test_spellings_of_one_class_are_one_class(labels, classes, indices):
    records = labelled(*labels)
    assert not table_labels.is_regression(records)
    assert table_labels.find_classes(records) == classes
    assert table_labels.as_classes(records, classes).tolist() == indices


def test_fractions_are_a_regression_and_doubtful_labels_are_refused():
    assert table_labels.is_regression(labelled("1", "2.5", "\u22123e0"))
    assert not table_labels.is_regression(labelled(*map(str, range(77))))
    with pytest.raises(VivaceError, match="--target classes or --target number"):
        table_labels.is_regression(labelled(*map(str, range(100, 400, 7))))
    for bad in ("n/a", "1,5", "nan", "1e999"):
        with pytest.raises(VivaceError, match=f"t.csv, line 4: the label '{bad}' is not a plain number"):
            table_labels.is_regression(labelled("1", "0", bad))


def test_a_split_keeps_the_training_classes_and_an_unknown_one_is_named():
    assert table_labels.as_classes(labelled("a", "C"), ["a", "b", "c"]).tolist() == [0, 2]
    with pytest.raises(VivaceError, match=r"t\.csv, line 3: the label 'd' is not one of the training classes"):
        table_labels.as_classes(labelled("b", "d"), ["a", "b", "c"])


def test_splits_are_found_by_name_and_stray_files_are_passed_over(tmp_path):
    for name in ("Training/part-1.csv", "Training/part-2.csv", "reviews_DEV.csv", "._train.csv", "__MACOSX/train.csv"):
        write(tmp_path / "d" / name, f"text,label\n{name},1\n")
    write(tmp_path / "d" / "test.csv", "text\nunlabelled\n")
    write(tmp_path / "d" / "README.txt", "About these reviews.")
    splits, notes = read_splits(str(tmp_path / "d"), COLUMNS)
    assert {split: [record.cells[0] for record in records] for split, records in splits.items()} == {
        "train": ["Training/part-1.csv", "Training/part-2.csv"],
        "val": ["reviews_DEV.csv"],
    }
    assert len(notes) == 1 and "test split is left out" in notes[0]


def test_two_copies_of_a_split_are_not_added_together(tmp_path):
    write(tmp_path / "train.csv", "text,label\na,1\n")
    write(tmp_path / "train.jsonl", '{"text": "a", "label": 1}\n')
    with pytest.raises(VivaceError, match="could each be the train split"):
        read_splits(str(tmp_path), COLUMNS)


def test_one_column_has_no_separator(tmp_path):
    path = write(tmp_path / "t.csv", 'text\nGood; really\n"so, so"\nends;\n')
    assert [record.cells[0] for record in read_table(path, ["text"])] == ["Good; really", "so, so", "ends;"]


def test_a_workbook_gives_the_one_sheet_that_has_the_columns():
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    for title in ("Reviews", "Old"):
        sheet = book.create_sheet(title)
        for row in (
            ["Reviews of 2026"],
            [],
            [None, "Text", "LABEL", "remark"],
            *([None, *row] for row in CLEAN),
            [None, "null", 3, None, "A note"],
        ):
            sheet.append(row)
    book.save("t.XLSX")
    with pytest.raises(VivaceError, match="Reviews and Old each have"):
        cells("t.XLSX")
    sheet.sheet_state = "hidden"
    book.save("t.XLSX")
    assert cells("t.XLSX") == [*CLEAN, ("null", "3")]
    assert read_table("t.XLSX", COLUMNS)[0].place == "t.XLSX (Reviews), row 4"


def test_trainset_and_testset_are_splits_and_a_run_beside_them_is_no_data(tmp_path):
    for name in ("trainset", "TestSet"):
        write(tmp_path / f"{name}.csv", f"text,label\n{name},a\n")
    for name in ("recipe.json", "metrics.jsonl"):
        write(tmp_path / "runs/first" / name, "{}")
    splits, notes = read_splits(str(tmp_path), COLUMNS)
    assert {split: [row.cells[0] for row in rows] for split, rows in splits.items()} == {
        "train": ["trainset"],
        "test": ["TestSet"],
    }
    assert not notes
