x ~ Normal(0, 1)
y ~ Normal(x, 1)
query a = E(x | y = 1 or y = 2)
query b = E(x | x + y = 1)
