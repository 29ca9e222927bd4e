#!/usr/bin/env python3
"""Fits a model of an epidemic to daily cases. Optuna proposes the parameters, and Gleaner tries them."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

import optuna

from gleaner_grid import Executor

TRIALS, AT_ONCE = 120, 4
DAYS, STEPS_A_DAY = 100, 200


def infected(contact: float, recovery: float) -> list[float]:
    """Each day's share of the population in the SIR model."""
    healthy, ill, days = 0.999, 0.001, []
    for _ in range(DAYS):
        for _ in range(STEPS_A_DAY):
            new = contact * healthy * ill / STEPS_A_DAY
            healthy, ill = healthy - new, ill + new - recovery * ill / STEPS_A_DAY
        days.append(ill)
    return days


def misfit(observed: list[float], contact: float, recovery: float) -> float:
    return sum((a - b) ** 2 for a, b in zip(observed, infected(contact, recovery)))


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1, constant_liar=True))
    observed = infected(contact=0.4, recovery=0.1)
    running: dict[Future[float], optuna.Trial] = {}
    with Executor() as pool:
        while running or len(study.trials) < TRIALS:
            while len(running) < AT_ONCE and len(study.trials) < TRIALS:
                trial = study.ask()
                contact = trial.suggest_float("contact", 0.1, 1)
                recovery = trial.suggest_float("recovery", 0.02, 0.5)
                running[pool.submit(misfit, observed, contact, recovery)] = trial
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                study.tell(running.pop(done), done.result())
    best = ", ".join(f"{name} {value:.2f}" for name, value in study.best_params.items())
    print(f"misfit of {study.best_value:.4f} with {best}")


if __name__ == "__main__":
    main()
