extern f: real weights "02f6d0e22503"
x ~ Normal(0.06306275, 0.96823197)
t ~ Bernoulli(logit=0.0034076945 + 1.0396565 * x)
y ~ Normal(f(x) + 1.176738173 * t, 0.9287768483)

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."

weights "extern.safetensors"
