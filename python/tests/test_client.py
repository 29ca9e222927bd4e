import sys
from pathlib import Path

import pytest
from support import gleaner, run_script, write

from gleaner_grid import Client, GleanerError

ROOT = Path(__file__).parents[2]
SQUARE = ["sh", "-c", "echo {x} >out; printf '{\"state\": %d}' $(({x} * {x}))"]


def test_a_file_and_a_dict_give_rows_a_table_and_files(grid):
    keys = {"command": SQUARE, "outputs": [Path("out")], "name": None}
    job = Client().submit(keys | {"split": {"grid": {"x": range(2, 4), "code": ["007", "1"]}}})
    assert job.wait().results() == gleaner("results", job.id)
    table = job.table()
    assert list(table.x) == [2, 2, 3, 3] and list(table.code) == ["007", "1"] * 2
    assert list(table["stdout.state"]) == [4, 4, 9, 9] and set(table.state) == {"done"}
    assert (job.download("files") / "3/out").read_text() == "3\n"

    write("sweep/data", "hello")
    write("sweep/job.toml", 'command = ["cat", "data"]\nsplit.range = "1"')
    assert [row["stdout"] for row in Client().submit("sweep/job.toml").stream()] == ["hello"]


def test_an_open_job_is_fed_while_its_rows_stream(grid):
    job = Client().submit({"command": SQUARE, "split": {"open": True}})
    assert job.add([{"x": 2}]) == [0]
    with pytest.raises(TimeoutError):
        job.wait(timeout=0)
    for row in job.stream():
        square = row["fields"]["state"]
        job.add([{"x": square}]) if square < 200 else job.close()
    assert [row["params"]["x"] for row in job.results()] == ["2", "4", "16"]


def test_a_failure_and_a_mistake_say_what_is_wrong(grid):
    job = Client().submit(
        {"command": ["sh", "-c", "echo broken >&2; false"], "split": {"range": "1"}}
    )
    with pytest.raises(GleanerError, match="(?s)is failed.*broken"):
        job.wait()
    assert job.wait(check=False).results()[0]["state"] == "failed"
    with pytest.raises(GleanerError, match="^unknown key `comand`.*`command`"):
        Client().submit({"comand": ["true"], "split": {"range": "1"}})
    with pytest.raises(GleanerError, match="99"):
        Client().job(99).results()


def test_with_no_server_and_no_queue_it_says_how_to_get_one():
    with pytest.raises(GleanerError, match="gleaner login"):
        Client()


def test_progress_shows_in_a_notebook_and_not_in_a_log(grid, capsys, monkeypatch):
    job = Client().submit({"command": ["true"], "split": {"range": "1-3"}}).wait()
    assert capsys.readouterr().err == ""
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    job.wait()
    assert "3/3" in capsys.readouterr().err


def test_the_readmes_example_runs():
    write("example.py", (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0])
    assert run_script("example.py") == "328350"


def test_the_manuals_checkpointing_function_runs():
    blocks = (ROOT / "docs/python.md").read_text().split("```python\n")
    example = next(it for it in blocks if "@checkpointing" in it).split("```")[0]
    write("example.py", example.replace("10**9", "10**6"))
    assert run_script("example.py") == str(sum(n * n for n in range(10**6)))


def test_optuna_finds_a_good_fit():
    assert float(run_script(ROOT / "examples/optuna/fit.py").split()[2]) < 1
