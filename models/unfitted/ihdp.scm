# The Infant Health and Development Program: home visits, and a child's later test score.
x: real[25]
visits(x) ~ Bernoulli(logit=linear(x))
score(visits, x)

query effect = E(score{visits = 1} - score{visits = 0})
