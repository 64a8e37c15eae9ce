x ~ Bernoulli(0.5)
y ~ Normal(x, 1)
intervention a { x = 2 }
intervention b { y ~ Normal(y, 1) }
intervention c { y = 1, y = 2 }
