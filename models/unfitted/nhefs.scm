# How much weight do smokers gain by quitting? The model of Hernán and Robins, "Causal Inference: What If", 13.3.
# examples/nhefs.py fetches the data.
sex, race, age, wt71, smokeintensity, smokeyrs
education, exercise, active: label

qsmk(sex, race, age, education, smokeintensity, smokeyrs, exercise, active, wt71)

wt82_71 ~ Normal(
  linear(qsmk, sex, race, education, exercise, active, age, age^2, wt71, wt71^2,
         smokeintensity, smokeintensity^2, smokeyrs, smokeyrs^2, qsmk * smokeintensity),
  ?
)

query effect = E(wt82_71{qsmk = 1} - wt82_71{qsmk = 0})
