# Simpson's paradox, in the counts of Charig et al. (1986): open surgery got the large stones.
stone
treatment(stone)
success(stone, treatment)

query open = P(success | do(treatment = "open"))
query percutaneous = P(success | do(treatment = "percutaneous"))
