const n = 3
L[0] ~ Normal(0, 1)
for t in 1..n {
  A[t] ~ Bernoulli(logit=L[t - 1])
  L[t] ~ Normal(L[t - 1] - A[t], 1)
  for k in 0..1 { M[t][k] = k * L[t] }
}
intervention always { for t in 1..n { A[t] = 1 } }
