a: real[2] ~ Normal(0, 1)
b: real[3] ~ Normal(0, 1)
c = a + b
d = a[2]
