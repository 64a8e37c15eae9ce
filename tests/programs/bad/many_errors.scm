x ~ Norml(0, 1)
y = 2 x
z ~ Normal(w, 1)
v ~ Poisson(-1)
