smoking ~ Bernoulli(0.3)
cancer ~ Bernoulli(0.1 + 0.2 * smokng)
