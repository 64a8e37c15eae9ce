# Exercise raises the heart rate. The numbers are illustrative.
exercise ~ Beta(2, 3)                        # effort, from rest (0) to flat out (1)
caffeine ~ Bernoulli(0.4)
heart_rate ~ Normal(65 + 90 * exercise + 6 * caffeine, 5)

# Hard: in the laboratory, the drug holds the rate still, and exercise no longer matters.
intervention blocker_in_lab { heart_rate = 60 }

# Soft: in daily life, it only weakens the response.
intervention blocker_in_life { heart_rate ~ Normal(58 + 35 * exercise + 6 * caffeine, 4) }

query slowed = E(heart_rate{blocker_in_life} - heart_rate)
query this_runner = E(heart_rate{blocker_in_life} | exercise = 0.8, caffeine = 0, heart_rate = 147)
