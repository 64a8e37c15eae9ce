`Ad Spend` ~ Gamma(2, rate=1)
`if` ~ Bernoulli(0.5)
exp = exp(`if`) + `Ad Spend`
E ~ Normal(exp, 1)
P = E > 2
größe ~ Normal(170, 10)
年齢 = floor(größe / 4)
`a``b` = 1
