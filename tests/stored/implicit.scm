x ~ Normal(0.06306275, 0.96823197)
t ~ Bernoulli(logit=0.0034076945 + 1.0396565 * x)
y = mlp(x, t, Normal(0, 1), hidden=[6], id="65a211cb379d")

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."

weights "implicit.safetensors"
