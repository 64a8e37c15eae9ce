x = 1.089 * LogNormal(0, 0.66) - 1.354
t(x): bool = mlp(x, hidden=[4, 3, 3, 3], activation=tanh, id="86bef8336732") + Mixture([0.15, 0.163, 0.038, 0.353, 0.296], [Normal(-0.5025, 0.07192), Normal(0.1091, 0.07192), Normal(-0.8427, 0.07192), Normal(0.09943, 0.07192), Normal(0.1841, 0.07192)]) > 0.273782
y(x, t) = mlp(x, t, Mixture([0.325, 0.08, 0.035, 0.125, 0.136, 0.299], [Normal(0.05237, 0.01932), Normal(-0.1839, 0.01932), Normal(0.04201, 0.01932), Normal(-0.1579, 0.01932), Normal(0.08969, 0.01932), Normal(0.01258, 0.01932)]), hidden=[3, 3, 3], activation=tanh, id="4d435be89c30")
k(y): int = bin(exp(clip(mlp(sign(y) * log1p(abs(y)), hidden=[4, 4, 4], activation=tanh, id="09ff221fad7e") + Mixture([0.339, 0.108, 0.164, 0.309, 0.08], [Normal(-0.1744, 0.05081), Normal(0.1283, 0.05081), Normal(0.198, 0.05081), Normal(0.1323, 0.05081), Normal(-0.351, 0.05081)]), -5, 5)), 0.521907, 1.8481, 2.33649, 2.97159)

weights "generated.safetensors"
