for t in 1..1000000000 { x[t] ~ Normal(0, 1) }
