"""`gemmery run trial=`: a kernel's trials, in this process."""

from collections.abc import Sequence

from gemmery.bench.verification.large_sizes import LargeSizes
from gemmery.bench.verification.session import Record, Running, Session
from gemmery.bench.verification.trials import Scope
from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Operation
from gemmery.errors import InputError


def run_trials(
    device: Device, operation: Operation, record: Record, case: Case, chosen: str, repeat: int
) -> int:
    """Run the chosen trials in a sweep's order until one fails, and return the exit status.

    Each launch is named before it starts, so after a crash the last line says how to repeat it.
    """
    scopes = Scope(case.dtype, case.layout), Scope.of(case)
    numbered = enumerate((trial for scope in scopes for trial in scope.trials(operation)), 1)
    trials = {str(number): trial for number, trial in numbered}
    names = _names(chosen, [*trials], operation.checker.is_users)

    def announce(running: Running | None) -> None:
        if running:
            print(f"trial={name}: {running.trial}", flush=True)

    session = Session(device, operation, [record], announce)
    for name in (each for _ in range(repeat) for each in names):
        if name == "cached":
            session.reject_cached_results(case)
        elif name == "large":
            LargeSizes(session, [case]).limits()
        else:
            session.run([trials[name]])
        if record.fault:
            print(f"wrong {record.fault}\nTo run only this trial, pass trial={name}")
            return 1
    if record.declined and not record.taken and names != ["large"]:
        print(f"unsupported: {record.declined[0]}")
    else:
        print("ok")
    return 0


def _names(chosen: str, numbers: Sequence[str], is_users: bool) -> list[str]:
    if chosen == "all":
        return [*numbers, "cached", *["large"] * is_users]
    if chosen not in (*numbers, "cached", "large"):
        raise InputError(
            f"trial={chosen}: it must be all, cached, large or a number from 1 to {len(numbers)}"
        )
    return [chosen]
