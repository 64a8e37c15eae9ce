x ~ Exponential(2)
y ~ Gamma(2, 3)
