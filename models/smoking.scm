# Smoking, tar and cancer. A gene makes people likelier both to smoke and to build up tar.
exogenous u ~ Normal(0, 1)

endogenous genotype(u) ~ Bernoulli(sigmoid(u))
endogenous smoking ~ Bernoulli(if genotype then 0.8 else 0.2)
tar ~ Bernoulli(0.05 + 0.1 * genotype + 0.8 * smoking)
cancer ~ Bernoulli(0.02 + 0.3 * tar)

intervention ban { smoking = 0 }
intervention campaign { smoking ~ Bernoulli(0.1 + 0.3 * genotype) }

# How much does smoking raise the risk of cancer?
query effect = E(cancer{smoking = 1} - cancer{smoking = 0})
# Of the smokers who have cancer, what share would a ban have spared?
query spared = P(not cancer{ban} | smoking, cancer)
