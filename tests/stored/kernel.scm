x ~ Normal(0.009374, 1.0124574)
t ~ Bernoulli(logit=-0.17331446 + 1.3421471 * x)
y ~ Normal(kernel(x, t, id="6643ccef24a4"), 0.61462032)

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."

weights "kernel.safetensors"
