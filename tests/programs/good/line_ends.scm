x ~ Normal(
  0,
  1
)
y = 1 +
  2 * x
z = if x > 0
  then y
  else
    -y
w = max(x,
  y)
