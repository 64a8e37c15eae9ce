smoker ~ Bernoulli(0.3)
region: {north, south, "<5", "say \"hi\""} ~ Categorical(0.4, 0.3, 0.2, 0.1)
grade: {1, 2, 3} ~ Categorical(logits=[0, smoker, 1], coupling="gumbel")
severity: {mild, moderate, severe} ~ match (smoker, region) {
  1, north: Categorical(0.5, 0.3, 0.2)
  1, _:     Categorical(0.6, 0.3, 0.1)
  0, "<5":  mild
  0, _:     Categorical(0.9, 0.08, 0.02)
}
cost = match severity { mild: 10, moderate: 100, severe: 1000 }
top = grade == 3 and severity != "mild"
band = if cost > 50 then "high" else "low"
