"""In a worker, keeps apart what each operation's code has read, and tells the supervisor."""

from collections import defaultdict
from collections.abc import Callable

from gemmery.contracts.operation import Operation
from gemmery.plugins import imports, reads


class OperationReads:
    """The reads add up for as long as the worker lives, since code may keep what it has read."""

    def __init__(self) -> None:
        self._tell: Callable[[reads.Reads], None] | None = None  # set only in a worker
        self._by_source: dict[str, dict[str, str]] = defaultdict(dict)
        self._source: str | None = None

    def start(self, bench: str, tell: Callable[[reads.Reads], None]) -> None:
        """`bench` names the class that runs the kernels, as in `module:Class`."""
        reads.pipeline_modules.add(bench.partition(":")[0])
        self._tell = tell

    def turn_to(self, operation: Operation) -> None:
        if self._tell and operation.source_digest != self._source:
            self._source = operation.source_digest
            imports.install()
            imports.forget_users_modules()
            reads.record_into(self._by_source[self._source], self._tell)
            self._tell(self._by_source[self._source])


OPERATION_READS = OperationReads()
