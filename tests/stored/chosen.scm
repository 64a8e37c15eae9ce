x ~ Normal(0.06306275, 0.96823197)
g: {"<5", north} ~ Categorical(0.41, 0.59, coupling="gumbel")
t(x) ~ Bernoulli(logit=0.0034076945 + 1.0396565 * x)
y(x, t, g) = kernel(x, t, g, id="551bf0702206") + 0.37839592 * SinhArcsinh(-0.76399361, 0.6161, skew=0.78, tail=1.1)
k(x, t) ~ Poisson(exp(-0.052149512 + 0.29641458 * x + 1.0224475 * t))
c(x) ~ Mixture(softmax([0, -0.092623858 - 1.8282456 * x]), [Truncated(SinhArcsinh(0.16558289 + 0.36806236 * x, exp(-0.47203559 + 0.33797933 * x), skew=0.7, tail=0.86), low=0), 0])

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."

weights "chosen.safetensors"
