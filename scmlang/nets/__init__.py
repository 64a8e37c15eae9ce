"""The networks that mechanisms may call."""

from collections.abc import Callable

from scmlang.ir.nodes import Net
from scmlang.nets.kernel import Kernel
from scmlang.nets.mlp import Mlp
from scmlang.nets.network import Network

__all__ = ["NETWORKS", "Network"]

NETWORKS: dict[str, Callable[[Net], Network]] = {"mlp": Mlp, "kernel": Kernel}
