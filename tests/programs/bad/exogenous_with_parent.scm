a ~ Normal(0, 1)
exogenous u ~ Normal(a, 1)
