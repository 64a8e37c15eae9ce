y ~ Normal(Normal(0, 1), 1)
