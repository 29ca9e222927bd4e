#!/usr/bin/env python3
"""The formula and the cubes for a van der Waerden number w(2; j, k), and a check of a colouring."""

import csv
import sys
from collections.abc import Iterator

USAGE = "usage: waerden.py generate J K N | waerden.py verify J K N RESULTS.csv"
CUBES = 12


def progressions(length: int, n: int) -> Iterator[range]:
    for step in range(1, n):
        for first in range(1, n - (length - 1) * step + 1):
            yield range(first, first + length * step, step)


def generate(j: int, k: int, n: int) -> None:
    """Variable i is true if the number i is red."""
    clauses = [[-i for i in red] for red in progressions(j, n)]
    clauses += [list(blue) for blue in progressions(k, n)]
    with open("waerden.cnf", "w") as formula:
        print("p cnf", n, len(clauses), file=formula)
        for clause in clauses:
            print(*clause, 0, file=formula)

    # Which is the first red number from the middle on? Each cube has half the space of the last.
    numbers = range(n // 2, n // 2 + CUBES - 1)
    with open("waerden.cubes", "w") as cubes:
        for place, first_red in enumerate(numbers):
            print(*(-i for i in numbers[:place]), first_red, file=cubes)
        print(*(-i for i in numbers), file=cubes)


def verify(j: int, k: int, n: int, results: str) -> None:
    with open(results, newline="") as table:
        output = next(row["stdout"] for row in csv.DictReader(table) if row["exit_code"] == "10")
    lines = [line.split() for line in output.splitlines()]
    red = {int(word) for words in lines if words[:1] == ["v"] for word in words[1:]}
    if any(all(i in red for i in numbers) for numbers in progressions(j, n)):
        sys.exit(f"the colouring has {j} red numbers in progression")
    if any(all(i not in red for i in numbers) for numbers in progressions(k, n)):
        sys.exit(f"the colouring has {k} blue numbers in progression")
    print("".join("R" if i in red else "." for i in range(1, n + 1)))
    print(f"w(2; {j}, {k}) > {n}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["generate", j, k, n]:
            generate(int(j), int(k), int(n))
        case ["verify", j, k, n, results]:
            verify(int(j), int(k), int(n), results)
        case _:
            sys.exit(USAGE)
