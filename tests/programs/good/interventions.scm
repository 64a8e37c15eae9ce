param slope = 2
exogenous z ~ Normal(0, 1)
latent weight ~ LogNormal(4, 0.2)
x(z) ~ Normal(slope * z, 1)
dose = max(0, 2 * x + Laplace(0, 1))
intervention hard { x = 0, dose = 1 }
intervention soft { x ~ Normal(0.5 * z, 1) }
intervention randomised { x = Bernoulli(0.5) }
intervention policy {
  dose = 0.1 * weight
  x *= 0.8
}
intervention capped { x = min(x, 10), slope = 0 }
intervention both { capped, dose += 1 }
query effect = E(dose{soft} - dose | x > 0)
