x: real[100000, 100000] ~ Normal(0, 1)
