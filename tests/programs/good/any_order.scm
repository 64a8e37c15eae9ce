y ~ Normal(slope * x, 1)
x ~ Normal(offset, 1)
param slope = 0.5
const offset = 2 * 3
