for t in 1..3 { L[t] ~ Normal(L[t - 1], 1) }
