# A treatment over six visits. Illness prompts treatment, and treatment eases later illness,
# so no ordinary adjustment for illness gives the effect.
const visits = 6

latent frailty ~ Normal(0, 1)
illness[0] ~ Normal(frailty, 1)

for t in 1..visits {
  treated[t] ~ Bernoulli(logit=illness[t - 1] - 0.5)
  illness[t] ~ Normal(0.7 * illness[t - 1] + 0.3 * frailty - 0.5 * treated[t], 0.5)
}
relapse ~ Bernoulli(logit=illness[visits] - 1)

intervention always { for t in 1..visits { treated[t] = 1 } }
intervention never { for t in 1..visits { treated[t] = 0 } }
intervention when_ill { for t in 1..visits { treated[t] = illness[t - 1] > 0 } }

query risk_difference = P(relapse{always}) - P(relapse{never})
query risk_when_ill = P(relapse | do(when_ill))
