x: bool ~ Normal(0, 1)
y ~ Normal(0, 1)
z = if y then 1 else 2
