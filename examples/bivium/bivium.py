#!/usr/bin/env python3
"""Recovers the state of the Bivium stream cipher from its keystream, with some bits given away.

    bivium.py generate [KNOWN_BITS]   writes keystream.txt and bivium.cnf for a planted state
    bivium.py verify RESULTS.csv      runs the cipher from the state that a solver found
"""

import csv
import itertools
import random
import sys
from collections.abc import Callable
from pathlib import Path

STATE_BITS = 177
FIRST_REGISTER = 93
KEYSTREAM_BITS = 200
KNOWN_BITS = 40
SEED = 1

# Takes bits, or the variables that stand for them.
Gate = Callable[[list[int]], int]


def parity(bits: list[int]) -> int:
    return sum(bits) % 2


def feedback(bits: list[int]) -> int:
    return parity([bits[0] & bits[1], *bits[2:]])


def run(state: list[int], gate: Gate) -> list[list[int]]:
    """Steps the cipher, and gives the four cells whose parity is each keystream bit."""
    taps = []
    for _ in range(KEYSTREAM_BITS):
        s = [0, *state]  # The specification counts from 1.
        taps.append([s[66], s[93], s[162], s[177]])
        t1 = gate([s[91], s[92], s[66], s[93], s[171]])
        t2 = gate([s[175], s[176], s[162], s[177], s[69]])
        state = [t2, *state[: FIRST_REGISTER - 1], t1, *state[FIRST_REGISTER:-1]]
    return taps


def keystream(state: list[int]) -> str:
    return "".join(str(parity(cells)) for cells in run(state, feedback))


class Formula:
    def __init__(self) -> None:
        self.variables = STATE_BITS
        self.clauses: list[list[int]] = []

    def require(self, variables: list[int], gate: Gate, value: int) -> None:
        """Forbids each assignment for which the gate gives another value."""
        for bits in itertools.product([0, 1], repeat=len(variables)):
            if gate(list(bits)) != value:
                self.clauses.append([-v if bit else v for v, bit in zip(variables, bits)])

    def feedback(self, inputs: list[int]) -> int:
        self.variables += 1
        self.require([*inputs, self.variables], feedback, 0)
        return self.variables


def generate(known_bits: int) -> None:
    planter = random.Random(SEED)
    state = [planter.getrandbits(1) for _ in range(STATE_BITS)]
    stream, formula = keystream(state), Formula()
    for cells, bit in zip(run(list(range(1, STATE_BITS + 1)), formula.feedback), stream):
        formula.require(cells, parity, int(bit))
    for variable in range(STATE_BITS - known_bits + 1, STATE_BITS + 1):
        formula.require([variable], parity, state[variable - 1])
    lines = [f"p cnf {formula.variables} {len(formula.clauses)}"]
    lines += [" ".join(map(str, [*clause, 0])) for clause in formula.clauses]
    Path("bivium.cnf").write_text("\n".join(lines) + "\n")
    Path("keystream.txt").write_text(stream + "\n")


def verify(results: Path) -> None:
    with results.open(newline="") as file:
        answers = [row["stdout"] for row in csv.DictReader(file) if row["exit_code"] == "10"]
    if not answers:
        sys.exit("no cube is satisfiable")
    model = {word for line in answers[0].splitlines() if line[:1] == "v" for word in line.split()}
    state = [int(str(variable) in model) for variable in range(1, STATE_BITS + 1)]
    if keystream(state) != Path("keystream.txt").read_text().strip():
        sys.exit("the state gives another keystream")
    print("this state reproduces the keystream:", "".join(map(str, state)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["generate"]:
        generate(int(sys.argv[2]) if sys.argv[2:] else KNOWN_BITS)
    elif len(sys.argv) == 3 and sys.argv[1] == "verify":
        verify(Path(sys.argv[2]))
    else:
        sys.exit(__doc__)
