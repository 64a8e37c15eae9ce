x ~ Normal(0.06306275, 0.96823197)
t ~ Bernoulli(logit=0.0034076945 + 1.0396565 * x)
y ~ Flow(x, t, hidden=[6], id="807be574f2a8")

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."

weights "flow.safetensors"
