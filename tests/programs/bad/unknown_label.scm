s: {mild, severe} ~ Categorical(0.5, 0.5)
y = s == sever
