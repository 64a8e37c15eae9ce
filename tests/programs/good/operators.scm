x ~ Uniform(1, 2)
a = -x^2 + 2**-x - (x - 1) / 3 % 2
b = not x > 1.5 or x < 1.2 and x != 1
c = clip(round(10 * x), 12, 18) + sign(a) * abs(a) + log1p(sqrt(x)) + logit(x / 3) + softplus(sin(x) * cos(x))
d = 1.1 < x <= 1.9
