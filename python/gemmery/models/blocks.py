"""Runs a block as its chain of steps while that is safe, and otherwise by its own forward."""

from collections.abc import Hashable
from typing import Any

from ..pickles import PickledByName
from .assumptions import has_global_hooks
from .chains import chain_of
from .products import Router
from .steps import Chain


class BlockRunner(PickledByName):
    """Takes the place of a block's forward."""

    chain: Chain | None = None  # A copy has none until it is renewed.

    def __init__(self, router: Router, chain: Chain | None) -> None:
        self.router, self.chain = router, chain

    def __getstate__(self) -> dict[str, Any]:
        return {"router": self.router}

    def renewed(self, block: Any) -> "BlockRunner":
        """The runner for a copy. Its forward is read again, since the code may have changed."""
        return BlockRunner(self.router, chain_of(block))

    def identity(self) -> Hashable:
        return self.router.identity(), self.chain and self.chain.identity()

    def run(self, block: Any, forward: Any, arguments: tuple[Any, ...]) -> Any:
        chain = self.chain
        if chain is None or has_global_hooks() or not chain.applies(block, arguments):
            return forward(block, *arguments)
        x, router = arguments[0], self.router
        for step in chain.steps:
            x = step.run(block, router, x, arguments)
        return x
