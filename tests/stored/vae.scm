x ~ Normal(0.06306275, 0.96823197)
t ~ Bernoulli(logit=0.0034076945 + 1.0396565 * x)
y ~ VAE(x, t, latent=1, hidden=[6], id="25e46b1304a9")

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."

weights "vae.safetensors"
