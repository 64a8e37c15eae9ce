# The smoking model of the PyC (pytorch-concepts) guide: concepts are degrees between 0 and 1,
# and a concept counts as present above one half.
const temperature = 1

# The guide leaves the gene's linear layer at a random start; these are its weight and bias.
param weight = 1
param bias = 0

exogenous u ~ Normal(0, 1)
genotype(u) ~ RelaxedBernoulli(sigmoid(weight * sigmoid(u) + bias), temperature=temperature)
smoking(genotype) = genotype > 0.5
tar(genotype, smoking) = genotype > 0.5 or smoking
cancer(tar) = tar

intervention ban { smoking = 0 }

query effect = E(cancer{smoking = 1} - cancer{smoking = 0})
