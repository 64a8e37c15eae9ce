s: {a, b, c} ~ Categorical(0.5, 0.3, 0.3)
