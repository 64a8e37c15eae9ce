"""The networks that mechanisms may call."""

from collections.abc import Callable

from scmlang.ir.nodes import Net
from scmlang.nets.flow import Flow
from scmlang.nets.kernel import Kernel
from scmlang.nets.mlp import Mlp
from scmlang.nets.network import Callee, Conditional, Network
from scmlang.nets.vae import Vae

__all__ = ["DRAWING", "NETWORKS", "Callee", "Conditional", "Network"]

NETWORKS: dict[str, Callable[[Net], Network]] = {"mlp": Mlp, "kernel": Kernel}
DRAWING: dict[str, Callable[[Net], Conditional]] = {"Flow": Flow, "VAE": Vae}
