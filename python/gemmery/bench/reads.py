"""Records, in a worker, the files and variables that each operation's code reads."""

from collections import defaultdict
from collections.abc import Callable

from gemmery.contracts.operation import Operation
from gemmery.plugins import imports, reads


class OperationReads:
    """Accumulates reads for the life of the worker, since code may cache what it has read."""

    def __init__(self) -> None:
        self._tell: Callable[[reads.Reads], None] | None = None  # set only in a worker
        self._by_source: dict[str, dict[str, str]] = defaultdict(dict)
        self._source: str | None = None

    def start(self, bench: str, tell: Callable[[reads.Reads], None]) -> None:
        """Start recording. `bench` names the class that runs the kernels, as in `module:Class`."""
        reads.pipeline_modules.add(bench.partition(":")[0])
        self._tell = tell

    def switch_to(self, operation: Operation) -> None:
        if self._tell and operation.source_digest != self._source:
            self._source = operation.source_digest
            imports.install()
            imports.forget_users_modules()
            reads.record_into(self._by_source[self._source], self._tell)
            self._tell(self._by_source[self._source])


OPERATION_READS = OperationReads()
