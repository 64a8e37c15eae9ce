match ~ Bernoulli(0.5)
