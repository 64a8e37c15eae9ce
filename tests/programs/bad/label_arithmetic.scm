grade: {1, 2, 3} ~ Categorical(0.2, 0.3, 0.5)
y ~ Normal(2 * grade, 1)
