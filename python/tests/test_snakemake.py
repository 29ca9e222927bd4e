import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE, gleaner, lines, wait_for, write

from snakemake_executor_plugin_gleaner._needs import needs_of

pytest.importorskip("snakemake")

SNAKEMAKE = [sys.executable, "-m", "snakemake", "--executor", "gleaner", "--jobs", "9"]
WORKFLOW = """
envvars: "WORD"

rule sum:
    input: expand("parts/{n}.txt", n=[1, 2])
    output: "sum.txt"
    shell: "cat {input} > {output}"

rule part:
    output: "parts/{n}.txt"
    threads: 2
    resources: mem_mb=900, runtime=5
    shell:
        '''
        echo {wildcards.n} $WORD $GLEANER_CORES >> {output}
        echo $$ >> starts
        until [ -e go ]; do sleep 0.1; done
        '''
"""


@pytest.fixture(autouse=True)
def word(monkeypatch):
    monkeypatch.setenv("WORD", "{a}")


def test_threads_and_resources_become_needs():
    assert needs_of(4, {"mem_mb": 900, "gpu": 2, "runtime": 30}) == {
        "cores": 4,
        "gpus": 2,
        "memory": "900MB",
        "time_limit": "30min",
        "expected_time": "30min",
    }
    assert needs_of(0, {"mem_mb": "<TBD>", "runtime": 1440}) == {
        "cores": 1,
        "gpus": 0,
        "time_limit": "1440min",
    }


def test_a_workflow_runs_and_a_failing_rule_says_why(grid):
    write("Snakefile", f"workdir: 'inner'\n{WORKFLOW}")
    write("inner/go", "")
    subprocess.run(SNAKEMAKE, check=True, timeout=PATIENCE)
    assert lines("inner/sum.txt") == ["1 {a} 2", "2 {a} 2"]
    assert [(it["name"], it["state"]) for it in gleaner("status")] == [
        ("part", "done"),
        ("sum", "done"),
    ]

    write("Snakefile", 'rule bad:\n    output: "x"\n    shell: "echo no $((6 * 7)) >&2; false"')
    ran = subprocess.run(SNAKEMAKE, check=False, capture_output=True, text=True, timeout=PATIENCE)
    assert ran.returncode == 1 and "no 42" in ran.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_workflow_cancels_its_units(grid, processes, how):
    write("Snakefile", WORKFLOW)
    snakemake = processes.start(*SNAKEMAKE)
    shell = Path("/proc", wait_for(lambda: lines("starts"))[0])
    snakemake.send_signal(how)
    snakemake.wait(PATIENCE)
    wait_for(lambda: gleaner("status", 1)["state"] == "cancelled" and not shell.exists())


def test_on_slurm_a_yielded_rule_runs_again_cleanly(cluster, processes):
    write("Snakefile", WORKFLOW)
    snakemake = processes.start(*SNAKEMAKE)
    for round in (1, 2):
        wait_for(lambda round=round: len(lines("starts")) >= 2 * round)
        cluster.take_every_node()
    write("go", "")
    assert snakemake.wait(PATIENCE) == 0 and lines("sum.txt") == ["1 {a} 2", "2 {a} 2"]
    outcomes = [it["outcome"] for it in cluster.attempts() if it["started"]]
    assert len(outcomes) >= 7 and not any("exit" in it or "signal" in it for it in outcomes)
