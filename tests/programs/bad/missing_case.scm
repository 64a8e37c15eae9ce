a ~ Bernoulli(0.5)
r: {north, south} ~ Categorical(0.5, 0.5)
y = match (a, r) {
  1, _: 1
  0, north: 2
}
