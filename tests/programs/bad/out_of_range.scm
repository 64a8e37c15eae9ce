x ~ Normal(0, -1)
y ~ Bernoulli(1.2)
z ~ Uniform(3, 1)
