"""A candidate's call, planned for operands of one shape and layout."""

from collections.abc import Sequence

from gemmery.bench.verification.buffers import Workspace
from gemmery.bench.verification.mismatches import UNKNOWN_TILE, WrongResult
from gemmery.contracts.device import Device
from gemmery.contracts.signature import Call
from gemmery.runtime.abi import Binary, PlannedCall


class PlannedCandidate:
    def __init__(
        self,
        device: Device,
        workspace: Workspace,
        binary: Binary,
        operation: str,
        call: Call,
        options: str = "",
        kernel: str | None = None,
    ) -> None:
        """Plan the call, or raise UnsupportedError if the library declines it."""
        self.call = PlannedCall(binary, *call, operation=operation, kernel=kernel, options=options)
        self.tile = tuple(binary.traits[self.call.choice.kernel].get("tiling", UNKNOWN_TILE))
        self._device, self._workspace = device, workspace
        workspace.reserve(self.call.choice.workspace_bytes)

    def run(self, addresses: Sequence[int]) -> None:
        self.call.run(addresses, self._device.stream, self._workspace.buffer.address())

    def poison_workspace(self) -> None:
        self._workspace.buffer.poison(self.call.choice.workspace_bytes)

    def check_workspace(self) -> None:
        if side := self._workspace.buffer.overrun(self.call.choice.workspace_bytes):
            raise WrongResult(f"it wrote {side} of its workspace")
