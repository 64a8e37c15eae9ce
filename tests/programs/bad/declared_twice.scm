x ~ Normal(0, 1)
x ~ Normal(1, 1)
