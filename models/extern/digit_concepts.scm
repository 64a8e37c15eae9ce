# A concept bottleneck: the digit is read from the seven bars that a clock's display would light for it.
extern encoder: real[16]

image: real[8, 8]
bars: bool[7] ~ Bernoulli(logit=linear(encoder(image)))
digit: {zero, one, two, three, four, five, six, seven, eight, nine} ~ Categorical(logits=linear(bars))
