a ~ Normal(0, 1)
b ~ Normal(0, 1)
y(a) ~ Normal(a + b, 1)
