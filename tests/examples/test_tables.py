import csv
import io

import numpy as np
import pytest

from examples.support.tables import format_table, read_table

pytestmark = pytest.mark.one_backend

CLEAN = "site,age\nZürich,61\nLong Beach,\nZürich,-4.5\nLong Beach,1e2\nZürich,7\n"


def read(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(path, ["site", "age"])
    return table.names("site"), table.numbers("age")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("site", "Site"),
        "\n" + CLEAN.replace("\n", ",,\n") + ",,,\n\n",
        CLEAN.replace("Zürich,61", '" ZÜRICH",61').replace("Long Beach,1", "long\xa0 beach ,1"),
        CLEAN.replace("Zürich,7", "Zu\u0308rich,7"),
        CLEAN.replace("Zürich,7", "\ufeffZürich\u200b,7"),
        CLEAN.replace("Beach,\n", "Beach,N/A\n"),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, content):
    sites, ages = read(tmp_path, content)
    assert sites == ["Zürich", "Long Beach"] * 2 + ["Zürich"]
    np.testing.assert_array_equal(ages, [61, np.nan, -4.5, 100, 7])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("", "first row"),
        ("Patients, 1988\n" + CLEAN, r"first row .* Received: \['patients', '1988'\]"),
        (CLEAN.replace("age", "age,Age"), "each column once"),
        (CLEAN.replace("-4.5", '"1,234"'), "line 4: 'age' must be a plain number.*'1,234'"),
        (CLEAN.replace("-4.5", "-4,5"), "line 4: the row has 3 cells"),
        (CLEAN.replace(",", ";").replace("-4.5", "1.250"), "line 4: 'age'.*can mean 1250"),
        (CLEAN.replace("-4.5", "inf"), "line 4: 'age'"),
        (CLEAN.replace("-4.5", "1e999"), "line 4: 'age'"),
        ('age,site\n1,Bern\n2,"Basel\n3,Bern\n', "line 3: a quotation mark"),
        (CLEAN + "Basel", "line 7: the row has 1 cells"),
        (CLEAN + "Total,163.5", "line 7: .*row of totals"),
        ("site,age\n", "no rows"),
        (CLEAN + ",55", "line 7: 'site' must be a name"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"(?=.*table\.csv).*{message}"):
        read(tmp_path, content)


def test_text_is_written_as_text_and_read_back_unchanged(tmp_path):
    texts = ["=1+1", "+a", "-b", "@c", "'=d", "'e", "-1.5", 'say "a,b"']
    content = format_table(["site", "age"], [{"site": text, "age": -2} for text in texts])
    assert content.decode().splitlines()[1:8] == [
        f"{cell},-2" for cell in ["'=1+1", "'+a", "'-b", "'@c", "''=d", "'e", "-1.5"]
    ]
    assert read(tmp_path, content)[0] == texts


@pytest.mark.parametrize("text", ["a\r=2+2", "a\n=2+2", "a;=2+2", "a\t=2+2"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_whatever_a_spreadsheet_splits_by(text, delimiter):
    content = format_table(["age", "site"], [{"site": text, "age": 1}]).decode()
    cells = [c for row in csv.reader(io.StringIO(content, ""), delimiter=delimiter) for c in row]
    assert cells and not [cell for cell in cells if cell.startswith("=")]


def test_a_point_is_decimal_in_a_file_with_commas(tmp_path):
    assert read(tmp_path, "site,age\nBern,1.250\n")[1].tolist() == [1.25]
