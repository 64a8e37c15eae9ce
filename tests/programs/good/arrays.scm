x: real[3] ~ Normal([0, 1, 2], 1)
image: real[2, 4, 4] ~ Uniform(0, 1)
const w = [[1, 0, 2], [0, 1, -1]]
h = tanh(dot(w, x))
pick ~ Categorical(softmax(x))
y = sum(h) + x[pick] + image[1][0][3] + max(x)
flags: bool[3] ~ Bernoulli(sigmoid(x))
