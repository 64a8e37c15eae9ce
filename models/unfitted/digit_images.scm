# A picture of a digit, caused by how far the pen slants and how hard it presses.
slant ~ Normal(?, ?)
intensity ~ Flow(slant)
image: real[12, 12] ~ VAE(slant, intensity, latent=8)
