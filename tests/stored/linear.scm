# A comment.
param slope = 1.012156
x ~ Normal(0.06306275, 0.96823197)
t ~ Bernoulli(logit=0.0034076945 + 1.0396565 * x)
g: {"<5", north} ~ Categorical(0.41, 0.59, coupling="gumbel")
y ~ Normal(0.60377662 + 0.31584479 * x - 0.018820623 * x^2 + 1.0572558 * (g == "north") + slope * t, 0.75862184)
intervention treat { t = 1 }
exposure t
outcome y

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."
