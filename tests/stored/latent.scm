latent u ~ Normal(0, 1)
x ~ Normal(0.83204421 * u, 0.5)
t ~ Bernoulli(logit=1.2410494 * u)
y ~ Normal(1.2306779 + 0.97831134 * t + 0.29561034 * u, 0.9076765)

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."
