g: {"<5", north} ~ Categorical(0.41, 0.59, coupling="gumbel")
t(g) ~ match (g) {
  "<5":  Bernoulli(0.51829268)
  north: Bernoulli(0.51271186)
}
y ~ match (t, g) {
  1, north: Normal(2.8041587, 0.78847516)
  _, _: StudentT(5, 1.3024777, 0.8407828)
}

fitted "The error is simulation error only. For the data's uncertainty, use `query --fit` on the unfitted model."
