# Weather makes wind forecasts miss, and a missed forecast costs money to balance on the grid.
weather ~ Normal(0, 1)
forecast_error ~ Normal(1.5 * weather, 1)
balancing_cost ~ Normal(1.2 * forecast_error, 1)

intervention perfect_forecast { forecast_error = 0 }
intervention better_forecast { forecast_error *= 0.5 }

query cost_of_weather = E(balancing_cost{weather += 1} - balancing_cost)
query variance_left = Var(balancing_cost{better_forecast}) / Var(balancing_cost)
