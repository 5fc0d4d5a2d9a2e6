import pytest

import impute_dask as imp
from impute_dask.auditing.query import AuditQuery, explain_empty_result
from tests.support import command, write

LOANS = {
    "Loan ID": [7, 8, 9, 10],
    "age": [None, 30, 40, 50],
    "income": [10.0, 20.0, None, 40.0],
    "agent_id": [None, 1, 2, 3],
}


def test_any_column_names_a_row_even_after_rows_were_dropped(run):
    steps = [{"method": "drop_rows", "columns": ["age"]}, "mean"]
    (record,) = run(LOANS, recipe={"steps": steps}).audit(key={"Loan ID": 9})
    assert (record["row"], record["column"], record["value_float"]) == (2, "income", 30)


def test_a_partition_key_narrows_the_query(run, tmp_path):
    for day in (1, 2):
        write(tmp_path / "in" / f"day={day}" / "a.parquet", LOANS)
    ran = run(tmp_path / "in", method="mean")
    assert [(r["file"], r["row"]) for r in ran.audit(key=["day=2", "Loan ID=7"])] == [
        ("day=2/a.parquet", 0)
    ]
    assert len(ran.audit(key={"day": 1})) == 2
    assert ran.audit(file="day=1/") == ran.audit(key={"day": 1})
    with pytest.raises(imp.InputError, match="Did you mean 'Loan ID'"):
        ran.audit(key=["loan_id=7"])
    with pytest.raises(imp.InputError, match="has no `key`"):
        ran.audit(key=7)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (AuditQuery(key=["Loan ID=99"]), "The output has no row with Loan ID=99."),
        (AuditQuery(row=4), "There is no row 4: positions in a file run from 0 to 3."),
        (AuditQuery("agent_id"), "No step fills 'agent_id' (an identifier), so it has no records."),
        (AuditQuery("income", [8]), "Nothing was edited there: it is as in the input."),
    ],
)
def test_an_empty_result_is_explained(run, query, message):
    ran = run(LOANS, recipe={"key": "Loan ID", "steps": ["mean"]})
    assert explain_empty_result(ran.output, query) == message


def test_the_command_shows_a_fill_with_its_uncertainty_and_donors(run):
    ran = run(LOANS, method="knn", k=2, search="exact")
    file, headings, _, row = command("audit", ran.output, "--key", "Loan ID=9").stdout.splitlines()
    assert file == "part-0.parquet"
    assert "uncertainty" in headings
    assert row.split()[:4] == ["2", "income", "filled", "30"]
    assert row.split()[-3:] in (["rows", "1,", "3"], ["rows", "3,", "1"])
