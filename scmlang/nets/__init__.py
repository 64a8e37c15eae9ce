"""The networks that mechanisms may call."""

from scmlang.nets.kernel import Kernel
from scmlang.nets.mlp import Mlp
from scmlang.nets.network import Network

NETWORKS: dict[str, type[Network]] = {"mlp": Mlp, "kernel": Kernel}
