x ~ Normal(0.06306275, 0.96823197)
t ~ Bernoulli(logit=0.0034076945 + 1.0396565 * x)
y ~ Normal(mlp(x, t, hidden=[6], id="fa3a67b2b2af"), 0.63035558)

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."

weights "mlp.safetensors"
